// Files on Windows. system.hpp describes the names.
#pragma once

#include <kvattn/core/system/common.hpp>
#include <kvattn/core/system/win32.hpp>

#include <span>
#include <string>
#include <utility>

namespace kvattn::detail::inline KVATTN_ABI::os {

struct Target {
  void* first;
  std::size_t bytes;
};

inline Cause last_error() {
  const win32::Dword error = win32::get_last_error();
  if (error == win32::error_invalid_text) return {"the name is not UTF-8"};
  Cause cause;
  wchar_t words[sizeof cause.text];
  win32::Dword size = win32::format_message(win32::system_message_on_one_line, nullptr, error, 0,
                                            words, sizeof cause.text, nullptr);
  while (size > 0 && (words[size - 1] == L' ' || words[size - 1] == L'.')) --size;
  if (win32::from_wide(win32::utf8, 0, words, static_cast<int>(size), cause.text,
                       sizeof cause.text - 1, nullptr, nullptr) == 0) {
    std::snprintf(cause.text, sizeof cause.text, "Windows error %u", error);
  }
  return cause;
}

/// Fails for bytes that are not UTF-8.
inline bool widen(const std::string& text, std::wstring& to) {
  to.resize(text.size());
  const auto size = static_cast<int>(lesser(std::ssize(text), INT32_MAX));
  to.resize(to_size(
      win32::to_wide(win32::utf8, win32::refuse_invalid_text, text.data(), size, to.data(), size)));
  return !to.empty();
}

class File {
 public:
  File() = default;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(); }

  /// With no `access`, it can only be asked about. Otherwise nobody may write to it meanwhile, as
  /// Windows need not update a file's time until its writer closes it.
  bool open(const std::string& path, win32::Dword access = win32::generic_read) {
    return widen(path, path_) &&
           hold(win32::create_file(path_.c_str(), access, win32::share_read | win32::share_delete,
                                   nullptr, win32::open_existing, win32::may_be_directory,
                                   nullptr));
  }

  /// Without a security descriptor, it inherits its folder's access.
  bool create(const std::wstring& path, void* descriptor) {
    win32::SecurityAttributes security{.descriptor = descriptor};
    return hold(win32::create_file(path.c_str(), win32::generic_write, win32::share_read, &security,
                                   win32::create_new, 0, nullptr));
  }

  /// Opens it so that `remove_unless_open` spares it. Others may still do anything, and rename it.
  bool claim(const std::wstring& path) {
    constexpr win32::Dword all = win32::share_read | win32::share_write | win32::share_delete;
    return hold(win32::create_file(path.c_str(), win32::generic_read, all, nullptr,
                                   win32::open_existing, 0, nullptr));
  }

  static void remove_unless_open(const std::wstring& path) {
    File().hold(win32::create_file(path.c_str(), win32::delete_access, /*sharing=*/0, nullptr,
                                   win32::open_existing, win32::delete_on_close, nullptr));
  }

  bool close() {
    return handle_ == nullptr || win32::close_handle(std::exchange(handle_, nullptr)) != 0;
  }

  bool read_status(FileStatus& to) const {
    to = {};
    if (win32::get_file_type(handle_) != win32::file_type_disk) return true;
    win32::FileInformation all = {};
    if (win32::get_file_information(handle_, &all) == 0) return false;
    to = {Index{all.size_high} << 32 | all.size_low,
          {all.written[0], all.written[1]},
          (all.attributes & win32::attribute_directory) == 0};
    return true;
  }

  /// Its path, with every link followed.
  bool read_path(std::wstring& to) const {
    to.resize(win32::longest_path);
    to.resize(win32::get_final_path(handle_, to.data(), win32::longest_path, 0));
    return !to.empty();
  }

  Index read(Index offset, std::span<std::byte> to) const {
    win32::Overlapped at{.offset = offset};
    win32::Dword done = 0;
    if (win32::read_file(handle_, to.data(), at_most(to.size()), &done, &at) != 0) return done;
    return win32::get_last_error() == win32::error_handle_eof ? 0 : -1;
  }

  /// Windows scatters only whole pages, of files that it does not cache.
  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): as on other systems
  Index scatter(Index, std::span<const Target>) const { return 0; }

  Index write(std::span<const std::byte> bytes) const {
    win32::Dword done = 0;
    if (win32::write_file(handle_, bytes.data(), at_most(bytes.size()), &done, nullptr) == 0) {
      return -1;
    }
    return done;
  }

  bool flush() const { return win32::flush_file(handle_) != 0; }

 private:
  static win32::Dword at_most(std::size_t bytes) {
    return static_cast<win32::Dword>(lesser(static_cast<Index>(bytes), 1 << 30));
  }

  bool hold(win32::Handle handle) {
    if (address_of(handle) != -1) handle_ = handle;
    return handle_ != nullptr;
  }

  std::wstring path_;
  win32::Handle handle_ = nullptr;
};

inline bool read_status(const std::string& path, FileStatus& to) {
  File file;
  return file.open(path, 0) && file.read_status(to);
}

/// Its file is open for as long as it has a draft's name.
class Draft {
 public:
  /// `scratch` must hold the longest access list, which has 64 KiB, and its header.
  bool create(const std::string& path, std::span<std::byte> scratch) {
    if (!widen(path, target_)) return false;
    const win32::Dword attributes = win32::get_file_attributes(target_.c_str());
    if (attributes == win32::invalid_attributes) {
      return win32::get_last_error() == win32::error_file_not_found && create_temporary(nullptr);
    }
    // Renaming onto a symbolic link would replace the link, and not the file that it names.
    if ((attributes & win32::attribute_reparse_point) != 0) {
      if (!file_.open(path, 0) || !file_.read_path(target_) || !file_.close()) return false;
    }
    win32::Dword needed = 0;
    if (win32::get_file_security(target_.c_str(), win32::dacl_information, scratch.data(),
                                 static_cast<win32::Dword>(scratch.size()), &needed) != 0) {
      return create_temporary(scratch.data());
    }
    const win32::Dword error = win32::get_last_error();  // some file systems have no access lists
    return (error == win32::error_not_supported || error == win32::error_invalid_function) &&
           create_temporary(nullptr);
  }

  Index write(std::span<const std::byte> bytes) const { return file_.write(bytes); }

  bool publish() {
    if (!file_.flush() || !file_.close() ||
        win32::move_file(temporary_.c_str(), target_.c_str(),
                         win32::move_replacing | win32::move_write_through) == 0) {
      return false;
    }
    exists_ = false;
    claim_.close();
    return true;
  }

  void discard() {
    file_.close();
    claim_.close();
    if (std::exchange(exists_, false)) win32::delete_file(temporary_.c_str());
  }

 private:
  std::wstring beside_target(const std::string& name) const {
    return target_.substr(0, target_.find_last_of(L"/\\:") + 1) +
           std::wstring(name.begin(), name.end());
  }

  /// Those that cannot be removed stay, and are no reason for a save to fail.
  void remove_abandoned_drafts() const {
    win32::FoundFile found = {};
    struct Search {
      win32::Handle handle;
      ~Search() {
        if (address_of(handle) != -1) win32::find_close(handle);
      }
    } const search{
        win32::find_first_file(beside_target(join({draft_prefix, "*"})).c_str(), &found)};
    if (address_of(search.handle) == -1) return;
    do {
      std::string name;
      for (const wchar_t c : std::wstring_view(found.name)) {
        name += c < 128 ? static_cast<char>(c) : '?';
      }
      if (is_draft_name(name) && (found.attributes & win32::attribute_reparse_point) == 0) {
        File::remove_unless_open(beside_target(name));
      }
    } while (win32::find_next_file(search.handle, &found) != 0);
  }

  bool create_temporary(void* descriptor) {
    remove_abandoned_drafts();
    do {
      temporary_ = beside_target(new_draft_name(win32::get_process_id()));
      exists_ = file_.create(temporary_, descriptor);
    } while (!exists_ && win32::get_last_error() == win32::error_file_exists);
    if (exists_) claim_.claim(temporary_);  // a saver who may not read the file does without
    return exists_;
  }

  std::wstring target_;
  std::wstring temporary_;
  bool exists_ = false;  // the temporary file
  File file_;
  File claim_;  // the same file, which stays open while `file_` is closed and renamed
};

}  // namespace kvattn::detail::inline KVATTN_ABI::os
