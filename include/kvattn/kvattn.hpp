// KV caches and attention for CPUs: the whole library, apart from kvattn/testing.
#pragma once

#include <kvattn/core/hide_macros.hpp>

#include <kvattn/attention/attend.hpp>
#include <kvattn/attention/merge.hpp>
#include <kvattn/cache/copy_sequence.hpp>
#include <kvattn/cache/make_cache.hpp>
#include <kvattn/indexer/select_keys.hpp>
#include <kvattn/model/model_files.hpp>
#include <kvattn/prompt/load.hpp>
#include <kvattn/prompt/save.hpp>
#include <kvattn/step/append_and_attend.hpp>
#include <kvattn/view/external.hpp>

#include <kvattn/core/restore_macros.hpp>
