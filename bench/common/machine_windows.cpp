// What Windows says.
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>

// It needs that one first.
#include <shellapi.h>

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "common/machine.hpp"

namespace kvattn::bench {

Processor processor() {
  Processor cpu;
  char name[256] = {};
  DWORD size = sizeof name;
  if (RegGetValueA(HKEY_LOCAL_MACHINE, R"(HARDWARE\DESCRIPTION\System\CentralProcessor\0)",
                   "ProcessorNameString", RRF_RT_REG_SZ, nullptr, name, &size) == ERROR_SUCCESS) {
    cpu.name = name;
    cpu.name.erase(cpu.name.find_last_not_of(' ') + 1);
  }
  size = 0;
  using Part = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
  GetLogicalProcessorInformationEx(RelationAll, nullptr, &size);
  std::vector<Part> room(size / sizeof(Part) + 1);  // each part has a size of its own
  if (GetLogicalProcessorInformationEx(RelationAll, room.data(), &size) == 0) return cpu;
  std::vector<HardwareThread> threads;
  for (DWORD at = 0; at < size;) {
    const Part& part =
        *reinterpret_cast<const Part*>(reinterpret_cast<const char*>(room.data()) + at);
    if (part.Relationship == RelationProcessorCore) {
      // EfficiencyClass, which older MinGW headers lack, is higher for a faster core.
      const BYTE efficiency_class = reinterpret_cast<const BYTE*>(&part.Processor)[1];
      threads.insert(threads.end(),
                     detail::to_size(std::popcount(part.Processor.GroupMask[0].Mask)),
                     {.core = at, .speed = efficiency_class});
    } else if (part.Relationship == RelationCache) {
      cpu.last_cache_bytes = std::max(cpu.last_cache_bytes, Index{part.Cache.CacheSize});
    }
    at += part.Size;
  }
  cpu.threads = std::ssize(threads);
  cpu.fast_cores = count_fast_cores(threads);
  return cpu;
}

Index available_memory() {
  MEMORYSTATUSEX status = {};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return static_cast<Index>(std::min(status.ullAvailPhys, status.ullAvailPageFile));
}

/// `argv` has only the letters of the system's code page.
std::vector<std::string> program_arguments(int /*argc*/, char** /*argv*/) {
  int count = 0;
  wchar_t** const words = CommandLineToArgvW(GetCommandLineW(), &count);
  std::vector<std::string> arguments;
  for (int i = 1; i < count; ++i) {
    const std::u8string word = std::filesystem::path(words[i]).u8string();
    arguments.emplace_back(word.begin(), word.end());
  }
  LocalFree(words);
  return arguments;
}

bool errors_go_to_a_terminal() {
  DWORD mode = 0;
  void* const errors = GetStdHandle(STD_ERROR_HANDLE);
  return GetConsoleMode(errors, &mode) != 0 &&
         SetConsoleMode(errors, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) != 0;
}

std::string system_name() { return "Windows"; }

void set_environment(const char* name, const std::string& value) { _putenv_s(name, value.c_str()); }

std::filesystem::path own_program() {
  std::wstring path(32768, L'\0');
  path.resize(GetModuleFileNameW(nullptr, path.data(), static_cast<DWORD>(path.size())));
  return path;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): other systems change the arguments
ProgramRun run_program(const std::filesystem::path& program, std::vector<std::string> arguments) {
  const auto not_started = [] {
    return ProgramRun{"", fmt::format("its process did not start: error {}", GetLastError()),
                      false};
  };
  std::wstring line = L'"' + program.wstring() + L'"';
  for (const std::string& argument : arguments) line += L' ' + path_of(argument).wstring();
  SECURITY_ATTRIBUTES inherited = {sizeof inherited, nullptr, TRUE};
  HANDLE ours = nullptr;
  STARTUPINFOW start = {};
  if (CreatePipe(&ours, &start.hStdOutput, &inherited, 0) == 0) return not_started();
  start.cb = sizeof start;
  start.dwFlags = STARTF_USESTDHANDLES;
  start.hStdError = GetStdHandle(STD_ERROR_HANDLE);
  PROCESS_INFORMATION child = {};
  const UINT mode = SetErrorMode(SEM_NOGPFAULTERRORBOX);  // so that a crash opens no window
  const bool started = CreateProcessW(program.c_str(), line.data(), nullptr, nullptr, TRUE, 0,
                                      nullptr, nullptr, &start, &child) != 0;
  ProgramRun run = started ? ProgramRun{} : not_started();
  SetErrorMode(mode);
  CloseHandle(start.hStdOutput);
  char part[256];
  for (DWORD count = 0; ReadFile(ours, part, sizeof part, &count, nullptr) != 0;) {
    run.output.append(part, count);
  }
  CloseHandle(ours);
  if (!started) return run;
  DWORD status = 0;
  WaitForSingleObject(child.hProcess, INFINITE);
  GetExitCodeProcess(child.hProcess, &status);
  CloseHandle(child.hThread);
  CloseHandle(child.hProcess);
  if (status != 0) run.failure = fmt::format("ended with status {:#x}", status);
  return run;
}

}  // namespace kvattn::bench
