// What Linux and macOS do alike.
#include <spawn.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "common/machine.hpp"

extern "C" char** environ;  // NOLINT(readability-redundant-declaration): macOS's headers lack it

namespace kvattn::bench {
namespace {

std::string read_to_end(int file) {
  std::string text;
  char part[256];
  for (ssize_t count = 0; (count = ::read(file, part, sizeof part)) != 0;) {
    if (count > 0) text.append(part, static_cast<std::size_t>(count));
    if (count < 0 && errno != EINTR) break;
  }
  return text;
}

std::string failure_of(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (WIFSIGNALED(status)) return std::string("crashed: ") + strsignal(WTERMSIG(status));
  return WEXITSTATUS(status) == 0 ? "" : "ended with status " + std::to_string(WEXITSTATUS(status));
}

ProgramRun not_started(int error) {
  return {"", std::string("its process did not start: ") + std::strerror(error), false};
}

}  // namespace

std::string system_name() {
  utsname names{};
  if (uname(&names) != 0) return "unknown system";
  // What follows the numbers is free text, and may name who built the kernel.
  const std::string release(names.release, std::strspn(names.release, "0123456789."));
  return std::string(names.sysname) + " " + release + ", " + names.machine;
}

void set_environment(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

ProgramRun run_program(const std::filesystem::path& program, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), program.string());
  std::vector<char*> words;
  words.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);

  int ends[2] = {};
  if (pipe(ends) != 0) return not_started(errno);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addclose(&actions, ends[0]);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  const std::string output = read_to_end(ends[0]);
  close(ends[0]);
  return error == 0 ? ProgramRun{output, failure_of(child)} : not_started(error);
}

}  // namespace kvattn::bench
