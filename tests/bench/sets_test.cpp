// The comparison of instruction sets, on turns that are made up, and the processes that take them.
#include "tune/sets.hpp"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <map>

#include "common/set_trial.hpp"
#include "support.hpp"
#include "tune/summary.hpp"

namespace kvattn::bench {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

/// A turn in which the first task takes so many seconds, and each of the others `rest`.
ProgramRun turn_of(double first, double rest = 1) {
  std::string output = fmt::format("time {}\r\n", first);
  for (std::size_t task = 1; task < set_tasks().size(); ++task) {
    output += fmt::format("time {}\n", rest);
  }
  return {output};
}

/// Of avx2 and amx, which get the number of their turn.
SetComparison compared(const std::function<ProgramRun(int)>& avx2,
                       const std::function<ProgramRun(int)>& amx) {
  const detail::simd::InstructionSet sets[] = {
      {"generic", true}, {"avx2", true}, {"avx512_bf16", false}, {"amx", true}};
  std::map<std::string, int> turns;
  return compare_sets(sets, [&](const std::string& name) {
    EXPECT_NE(name, "avx512_bf16");
    if (name == "generic") return ProgramRun{"absent\n"};
    return (name == "amx" ? amx : avx2)(turns[name]++);
  });
}

ProgramRun steady_turn(int /*turn*/) { return turn_of(1); }

TEST(Sets, NameOneThatClearlyBeatsTheDefault) {
  const SetComparison sets =
      compared([](int turn) { return turn_of(turn == 2 ? 3 : 0.5, 1.25); }, steady_turn);
  const std::string text = sets_text(sets);
  EXPECT_THAT(text, HasSubstr("The default, amx, is not the fastest"));
  EXPECT_THAT(text, HasSubstr("decode bf16: avx2 is 2.00x as fast, but takes 1.25x the time"));
  EXPECT_THAT(text, HasSubstr("KVATTN_ISA=avx2 "));
  EXPECT_THAT(text, HasSubstr("amx passed its own check"));
  EXPECT_THAT(text, HasSubstr("generic       runs here, but is not in this build"));
  EXPECT_THAT(text, HasSubstr("avx512_bf16   not for this CPU"));
  const auto json = nlohmann::json::parse(to_json(job_for(""), {}, sets)).at("instruction_sets");
  EXPECT_EQ(json.at("default"), "amx");
  EXPECT_EQ(json.at("faster"), nlohmann::json({{"decode bf16", "avx2"}}));
  EXPECT_EQ(json.at("sets").at(1).at("attention_us").at("decode bf16"), 5e5);
}

TEST(Sets, KeepTheDefaultAgainstASmallOrUnsteadyLead) {
  const auto kept = HasSubstr("No set clearly beats the default, amx.");
  EXPECT_THAT(sets_text(compared([](int) { return turn_of(0.95); }, steady_turn)), kept);
  const auto unsteady = [](int turn) { return turn_of(turn % 3 == 0 ? 1.2 : 0.5); };
  EXPECT_THAT(sets_text(compared(unsteady, steady_turn)), kept);
}

void expect_too_noisy(const SetComparison& sets) {
  EXPECT_THAT(sets_text(sets), HasSubstr("The timing was too noisy"));
  EXPECT_THAT(sets_text(sets), Not(HasSubstr("KVATTN_ISA")));
  const auto json = nlohmann::json::parse(to_json(job_for(""), {}, sets)).at("instruction_sets");
  EXPECT_EQ(json.at("noisy"), true);
  EXPECT_TRUE(json.at("faster").empty());
}

TEST(Sets, NameNoWinnerIfTheTimesScatter) {
  expect_too_noisy(compared(steady_turn, [](int turn) { return turn_of(turn == 0 ? 1 : 100); }));
}

TEST(Sets, NameNoWinnerIfThreadsWaitedForCores) {
  const auto waiting = [](const std::string& share) {
    return [share](int) { return ProgramRun{turn_of(2).output + "waited " + share + "\n"}; };
  };
  expect_too_noisy(compared(steady_turn, waiting("0.5")));
  EXPECT_THAT(sets_text(compared(steady_turn, waiting("0.01"))), HasSubstr("avx2 is 2.00x"));
}

TEST(Sets, StopEarlyIfNoneIsClose) {
  const SetComparison sets = compared([](int) { return turn_of(2, 2); }, steady_turn);
  EXPECT_EQ(sets.usual()->times.at(0).size(), 3U);
}

TEST(Sets, GoOnAfterACrashOrAWrongResult) {
  const auto crashing = [](int turn) {
    return turn == 0 ? turn_of(1) : ProgramRun{"time 1\ntime 1\n", "crashed: Illegal instruction"};
  };
  const std::string text = sets_text(compared(steady_turn, crashing));
  EXPECT_THAT(text, HasSubstr("FAILED at prompt bf16: crashed: Illegal instruction"));
  EXPECT_THAT(text, HasSubstr("The default, amx, failed.\nTo choose a set, put KVATTN_ISA=avx2 "));
  EXPECT_THAT(sets_text(compared([](int) { return ProgramRun{"failed far off\n"}; }, steady_turn)),
              HasSubstr("avx2          FAILED at decode bf16: far off"));
  EXPECT_THAT(sets_text(compared(steady_turn,
                                 [](int) {
                                   return ProgramRun{"", "crashed"};
                                 })),
              HasSubstr("FAILED at its start"));
}

TEST(Sets, SayWhyAMatrixUnitIsNotUsed) {
  const std::string text = sets_text(compared(steady_turn, [](int) {
    return ProgramRun{"fallback it was refused\n" + turn_of(1).output};
  }));
  EXPECT_THAT(text, HasSubstr("amx runs without its matrix unit: it was refused."));
  EXPECT_THAT(text, Not(HasSubstr("passed")));
}

TEST(Sets, AreReportedWithoutAModel) {
  EXPECT_TRUE(job_for("--report --threads 2").report_only);
  EXPECT_THAT([] { job_for("--report --tokens 5"); }, refuses("excludes"));
  const std::string report = machine_report(compared(steady_turn, steady_turn));
  EXPECT_THAT(report, HasSubstr(processor().name));
  EXPECT_THAT(report, HasSubstr("\nLinux "));
}

TEST(Programs, TellHowTheyEnded) {
  const ProgramRun killed = run_program("/bin/sh", {"-c", "echo so far; kill -KILL $$"});
  EXPECT_EQ(killed.output, "so far\n");
  EXPECT_THAT(killed.failure, HasSubstr("crashed"));
  EXPECT_EQ(run_program("/bin/sh", {"-c", "exit 3"}).failure, "ended with status 3");
  EXPECT_EQ(run_program("/bin/sh", {"-c", "true"}).failure, "");
  EXPECT_FALSE(run_program(own_program() / "none", {}).started);
}

}  // namespace
}  // namespace kvattn::bench
