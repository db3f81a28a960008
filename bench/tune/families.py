"""Keeps the tuner's defaults for omitted fields those of the installed transformers.

    families.py write TUNER    writes config/families.inc; build the tuner again after that
    families.py check TUNER    fails unless each family, with fields omitted, is right or refused

A config is right if the tuner reads it as it reads the same config after transformers filled it in.
"""

import dataclasses
import functools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

Config = dict[str, Any]

FOLDER = Path(__file__).parent / "config"
# The fields that the tuner reads are among the quoted words of its source. Those for the size of a
# recurrent state take no defaults.
SOURCES = [path for path in FOLDER.glob("*.[ch]pp") if path.stem != "state_size"]
READ = set(re.findall(r'"(\w+)"', "".join(path.read_text() for path in SOURCES)))
SIZES = ("hidden_size", "num_attention_heads", "num_hidden_layers")


@functools.cache
def run_tuner(text: str) -> tuple[bool, str]:
    flags = ["--config", "/dev/stdin", "--describe", "--formats", "f16"]
    done = subprocess.run(
        [sys.argv[2], *flags], input=text, capture_output=True, text=True, check=False
    )
    return done.returncode == 0, done.stdout + done.stderr


def ask(config: Config) -> tuple[bool, str]:
    """Whether the tuner accepts a config, and what it says."""
    return run_tuner(json.dumps(config, sort_keys=True))


def filled(config: Config) -> Config | None:
    """All fields, as transformers completes them; None if it refuses the config."""
    family = transformers.CONFIG_MAPPING[config["model_type"]]
    try:
        made = family.from_dict(json.loads(json.dumps(config)))
        return {
            **json.loads(made.to_json_string(use_diff=False)),
            "model_type": config["model_type"],
        }
    except Exception:  # each class has errors of its own
        return None


def text_types() -> dict[str, str]:
    """The type of the text model, for each type of model that generates text."""
    modeling_auto = transformers.models.auto.modeling_auto
    types = {}
    for name in {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }:
        config = filled({"model_type": name}) or {}
        for part in ("thinker_config", "text_config", "llm_config", "language_config", "decoder"):
            config = config[part] if isinstance(config.get(part), dict) else config
        if config.get("model_type") in transformers.CONFIG_MAPPING:
            types[name] = config["model_type"]
    return types


def telling(config: Config) -> Config:
    """The fields that the tuner reads, or that it names in refusing the config."""
    accepted, words = ask(config)
    names = READ if accepted else READ | set(re.findall(r"\w+", words))
    return {name: value for name, value in config.items() if name in names}


def defaults(name: str) -> Config:
    """The constant defaults of a family. What its class derives is left to the tuner's code."""
    usual = telling(filled({"model_type": name}) or {})
    constants = {
        field.name: usual[field.name] if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(transformers.CONFIG_MAPPING[name])
        if field.name in usual and (field.name != "is_encoder_decoder" or field.default)
    }
    return {key: value for key, value in sorted(constants.items()) if value is not None}


def write() -> None:
    types = text_types()
    lines = [f"// Written by ../families.py, from transformers {transformers.__version__}."]
    for name in sorted({*types, *types.values()}):
        entry = defaults(name) if name in types.values() else types[name]
        lines.append(f'{{"{name}", R"({json.dumps(entry, separators=(",", ":"))})"}},')
    (FOLDER / "families.inc").write_text("\n".join(lines) + "\n")


def omissions(name: str) -> Iterator[Config]:
    """Configs with fields omitted, in two sizes so that constant and derived defaults differ."""
    family = transformers.CONFIG_MAPPING[name]
    usual = filled({"model_type": name}) or {}
    sizes = [family.attribute_map.get(size, size) for size in SIZES]
    changed = {size: 2 * usual[size] for size in sizes if isinstance(usual.get(size), int)}
    if sizes[0] in changed:
        changed[sizes[0]] *= 2
    if "use_sliding_window" in usual:
        changed["use_sliding_window"] = True
    for given in ({"model_type": name}, {"model_type": name, **changed}):
        yield given
        if (whole := filled(given)) is not None:
            whole = telling(whole)
            for omitted in whole.keys() - {"model_type"}:
                yield {key: value for key, value in whole.items() if key != omitted}


def check() -> int:
    names = sorted(set(text_types().values()))
    right = refused = wrong = 0
    for name in names:
        for config in omissions(name):
            if (whole := filled(config)) is None:
                continue
            if not ask(config)[0]:
                refused += 1
            elif ask(config) == ask(whole):
                right += 1
            else:
                wrong += 1
                omitted = sorted(telling(whole).keys() - config.keys())
                print(f"{name} without {omitted}:\n{ask(config)[1]}but it is\n{ask(whole)[1]}")
    print(f"{len(names)} families: {right} configs right, {refused} refused, {wrong} wrong")
    return int(wrong > 0)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("write", "check"):
        sys.exit(__doc__)
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if sys.argv[1] == "check":
        sys.exit(check())
    write()
