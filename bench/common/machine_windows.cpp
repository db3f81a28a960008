// What Windows says.
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>

// It needs that one first.
#include <shellapi.h>

#include <algorithm>
#include <bit>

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

}  // namespace kvattn::bench
