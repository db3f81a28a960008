// The limits that Linux's control groups (cgroups) set on this process, as in a container.
#pragma once

#include <kvattn/core/text.hpp>

#include <cstdio>
#include <string>
#include <string_view>

namespace kvattn::detail::inline KVATTN_ABI::os {

/// The tightest limits of the process's cgroups and those around them. INT64_MAX stands for none.
struct CgroupLimits {
  Index cpus = INT64_MAX;  // the quota of CPU time, rounded up to whole CPUs
  Index memory_bytes = INT64_MAX;
};

namespace cgroup {

/// Empty for a file that cannot be read.
inline std::string read_text(const std::string& path) {
  std::string text;
  std::FILE* const file = std::fopen(path.c_str(), "r");
  if (file == nullptr) return text;
  for (char part[4096]; std::fgets(part, sizeof part, file) != nullptr;) text += part;
  std::fclose(file);
  return text;
}

/// Lowers the limits to those of one cgroup, of version 1 or 2. A limit that is not set reads as
/// "max", as -1 or as a number of 19 digits, none of which `parse_count` takes.
inline void apply_folder(const std::string& folder, CgroupLimits& limits) {
  const auto read = [&](const char* name) { return read_text(folder + "/" + name); };
  const auto take_count = [](std::string_view& text) {
    return parse_count(take_until(text, " \n"));
  };
  for (const std::string& text :
       {read("cpu.max"), read("cpu.cfs_quota_us") + read("cpu.cfs_period_us")}) {
    std::string_view rest = text;
    const Index quota = take_count(rest);
    const Index period = take_count(rest);
    if (quota > 0 && period > 0) limits.cpus = lesser(limits.cpus, ceil_div(quota, period));
  }
  for (const std::string& text : {read("memory.max"), read("memory.limit_in_bytes")}) {
    std::string_view rest = text;
    const Index bytes = take_count(rest);
    if (bytes >= 0) limits.memory_bytes = lesser(limits.memory_bytes, bytes);
  }
}

/// Takes a path from a line of mountinfo, where a space or a backslash is \ and three octal digits.
/// The root becomes the empty path.
inline std::string take_path(std::string_view& line) {
  std::string_view field = take_until(line, " ");
  if (field == "/") return {};
  std::string path(take_until(field, "\\"));
  while (field.size() >= 3) {
    path += static_cast<char>((field[0] - '0') * 64 + (field[1] - '0') * 8 + (field[2] - '0'));
    field.remove_prefix(3);
    path += take_until(field, "\\");
  }
  return path;
}

/// Applies the cgroup at `path` and those around it, as far as a line of mountinfo shows them.
/// Version 1 has a hierarchy for each list of `controllers`. Version 2 has one, with an empty list.
inline void apply_mount(const std::string& root, std::string_view mount,
                        std::string_view controllers, std::string_view path, CgroupLimits& limits) {
  for (int field = 0; field < 3; ++field) take_until(mount, " ");
  const std::string top = take_path(mount);  // a container may see only its part of the hierarchy
  const std::string folder = root + take_path(mount);
  const std::string options = "," + std::string(mount.substr(mount.rfind(' ') + 1)) + ",";
  const bool is_hierarchy =
      controllers.empty() ? mount.find(" - cgroup2 ") != std::string_view::npos
                          : mount.find(" - cgroup ") != std::string_view::npos &&
                                options.find("," + std::string(controllers) + ",") < options.size();
  const std::string own = std::string(path) + "/";
  if (!is_hierarchy || !own.starts_with(top + "/") || own.starts_with("/../")) return;
  for (std::size_t end = top.size(); end < own.size(); end = own.find('/', end + 1)) {
    apply_folder(folder + own.substr(top.size(), end - top.size()), limits);
  }
}

}  // namespace cgroup

/// Reads /proc and the cgroup file systems, below the folder `root`.
inline CgroupLimits read_cgroup_limits(const std::string& root = "") {
  CgroupLimits limits;
  const std::string groups = cgroup::read_text(root + "/proc/self/cgroup");
  const std::string mounts = cgroup::read_text(root + "/proc/self/mountinfo");
  for (std::string_view lines = groups; !lines.empty();) {
    std::string_view line = take_until(lines, "\n");  // "number:controllers:path"
    take_until(line, ":");
    const std::string_view controllers = take_until(line, ":");
    for (std::string_view rest = mounts; !rest.empty();) {
      cgroup::apply_mount(root, take_until(rest, "\n"), controllers, line, limits);
    }
  }
  return limits;
}

/// So many `threads`, or as many as the CPU quota keeps busy if that is fewer. The quota is read at
/// the first call.
inline int within_cpu_quota(int threads) {
#ifdef __linux__
  static const Index cpus = read_cgroup_limits().cpus;
  return static_cast<int>(lesser(threads, cpus));
#else
  return threads;
#endif
}

}  // namespace kvattn::detail::inline KVATTN_ABI::os
