// The token ids of all sequences and checkpoints, as a tree in which equal prefixes are stored
// once.
//
// A *path* has the ids of some successive positions. Where a sequence leaves one, a new path
// branches off, and the old one is not split. If its end goes, a branch takes that place. Each
// scope has a tree of its own. Nothing is hashed.
//
//   position   0                    4000
//   path       |--------------------+-------------|      `|` is the end of some prefix
//   branch                          +------|---|
#pragma once

#include <kvattn/core/buffer.hpp>

#include <algorithm>

namespace kvattn::detail::inline KVATTN_ABI {

using TokenIds = std::span<const std::int32_t>;

struct Prefix;

struct IdPath {
  /// Where a path leaves its parent, and with which id. For the root of a tree, that is its scope.
  struct Key {
    Index position = 0;
    Index id = 0;

    bool operator<(const Key& other) const {
      return position != other.position ? position < other.position : id < other.id;
    }
  };
  struct Branch {
    Key key;
    IdPath* path;
  };

  IdPath* parent = nullptr;
  Key key = {};
  Buffer<std::int32_t> ids = {};
  Buffer<Branch> branches = {};  // in the order of their keys
  Prefix* prefixes = nullptr;    // a list of those that end here
  Index users = 0;               // of those, the needed ones; and the branches that have users

  Index start() const { return key.position; }
  Index end() const { return start() + ids.size(); }

  /// The number of the first branch that is not before `least`.
  Index first_branch(const Key& least) const {
    const auto all = branches.span();
    const auto is_before = [&](const Branch& branch) { return branch.key < least; };
    return std::partition_point(all.begin(), all.end(), is_before) - all.begin();
  }

  IdPath* branch(const Key& wanted) const {
    const Index i = first_branch(wanted);
    return i < branches.size() && !(wanted < branches[i].key) ? branches[i].path : nullptr;
  }
};

/// A tree's first `length` ids, of which the last is in that path.
struct IdPlace {
  IdPath* path = nullptr;
  Index length = 0;

  IdPlace cut(Index shorter) const {
    IdPath* last = path;
    while (last->start() >= shorter && last->parent->parent != nullptr) last = last->parent;
    return {last, shorter};
  }

  Index scope() const { return cut(0).path->key.id; }

  /// Fills `length` ids.
  void read(std::int32_t* ids) const {
    for (IdPlace at = *this; at.length > 0; at = at.cut(at.path->start())) {
      std::copy_n(at.path->ids.data(), at.length - at.path->start(), ids + at.path->start());
    }
  }

  /// Goes on for as long as the tree has these `next` ids. It calls `parts(place)` before each id
  /// in whose place the tree has another, or has another too.
  template <class Parts>
  IdPlace follow(TokenIds next, Parts parts) const {
    for (IdPlace at = *this;;) {
      const IdPath& own = *at.path;
      const TokenIds held = own.ids.span().subspan(to_size(at.length - own.start()));
      const Index same =
          std::mismatch(held.begin(), held.end(), next.begin(), next.end()).first - held.begin();
      next = next.subspan(to_size(same));
      const Index end = at.length + same;
      for (Index i = own.first_branch({at.length, INT64_MIN});
           i < own.branches.size() && own.branches[i].key.position < end;
           i = own.first_branch({own.branches[i].key.position + 1, INT64_MIN})) {
        parts(IdPlace{at.path, own.branches[i].key.position});
      }
      at.length = end;
      if (next.empty()) return at;
      IdPath* const branch = own.branch({end, next[0]});
      const Index others = own.branches.size() - own.first_branch({end, INT64_MIN});
      if (end < own.end() || others > (branch == nullptr ? 0 : 1)) parts(at);
      if (branch == nullptr) return at;
      at = {branch, end + 1};
      next = next.subspan(1);
    }
  }
  IdPlace follow(TokenIds next) const {
    return follow(next, [](const IdPlace&) {});
  }
};

/// What keeps some ids in the index. Its owner derives from it, and does not move it.
struct Prefix {
  IdPlace place = {};
  bool is_needed = true;  // or else it may be evicted
  Prefix* previous = nullptr;
  Prefix* next = nullptr;
};

/// All prefixes must be removed before it is destroyed.
class PrefixIndex {
 public:
  PrefixIndex() = default;
  PrefixIndex(const PrefixIndex&) = delete;
  PrefixIndex& operator=(const PrefixIndex&) = delete;

  /// The memory of a path, with room for its lists to double. Adding so many ids takes no more.
  static Index path_bytes(Index ids) { return 384 + id_bytes * ids; }

  Index bytes() const { return bytes_; }

  /// No less than would be left with the needed prefixes alone. Each path ends with some prefix.
  Index needed_bytes() const {
    return lesser(used_paths_.count, needed_.count) * path_bytes(0) +
           lesser(used_paths_.ids, needed_.ids) * id_bytes;
  }

  /// The start of a scope's tree. It has no path if the scope has no prefix.
  IdPlace find_scope(Index scope) const { return {top_.branch({0, scope})}; }

  /// The same, but it adds the tree. The next call must move a prefix there.
  IdPlace add_scope(Index scope) {
    const IdPlace found = find_scope(scope);
    return found.path != nullptr ? found : IdPlace{&add_path(top_, {0, scope}, 0)};
  }

  /// Makes a prefix longer. Throws CapacityError if the system refuses the memory.
  void extend(Prefix& prefix, TokenIds ids) {
    IdPlace at = prefix.place.follow(ids);
    ids = ids.subspan(to_size(at.length - prefix.place.length));
    const Index count = std::ssize(ids);
    if (count > 0 && at.length < at.path->end()) {
      at.path = &add_path(*at.path, {at.length, ids[0]}, count);
    }
    at.path->ids.reserve(at.path->ids.size() + count);
    for (const std::int32_t id : ids) at.path->ids.add(id);
    count_ids(*at.path, count);
    move(prefix, {at.path, at.length + count});
  }

  /// Puts a prefix at a place, or with none removes it. The ids that only it had go, and any
  /// other `IdPlace` than a prefix's may then be void.
  void move(Prefix& prefix, const IdPlace& place) {
    const IdPlace old = prefix.place;
    if (prefix.is_needed) {
      needed_.add(old.path != nullptr ? -1 : 0, old.length);
      needed_.add(place.path != nullptr ? 1 : 0, place.length);
    }
    if (old.path != place.path) {
      if (old.path != nullptr) unlink(prefix);
      if (place.path != nullptr) link(prefix, *place.path);
    }
    prefix.place = place;
    if (old.path != nullptr) prune(old);
  }

  void set_needed(Prefix& prefix, bool is_needed) {
    if (std::exchange(prefix.is_needed, is_needed) == is_needed) return;
    needed_.add(is_needed ? 1 : -1, prefix.place.length);
    count_user(prefix.place.path, is_needed ? 1 : -1);
  }

  /// Calls `visit(prefix, ids that it has in common with the place)` for each that has more than
  /// `least` in common. `visit` returns a new `least`, so nearer prefixes come first.
  template <class Visit>
  static void search(IdPlace place, Index least, Visit visit) {
    const IdPath* searched = nullptr;
    for (IdPath* path = place.path; place.length > least; path = path->parent) {
      for (Prefix* each = path->prefixes; each != nullptr; each = each->next) {
        const Index common = lesser(each->place.length, place.length);
        if (common > least) least = visit(*each, common);
      }
      for (Index i = path->branches.size(); i-- > 0;) {
        const IdPath* const branch = path->branches[i].path;
        const Index common = lesser(branch->start(), place.length);
        if (common <= least) break;
        if (branch != searched) least = search_below(branch, common, least, visit);
      }
      searched = path;
      place.length = path->start();
    }
  }

 private:
  static constexpr Index id_bytes = 8;

  struct Total {
    Index count = 0;
    Index ids = 0;

    void add(Index sign, Index length) {
      count += sign;
      ids += sign * length;
    }
  };

  /// Without recursion, as a long chat makes a deep tree.
  template <class Visit>
  static Index search_below(const IdPath* top, Index common, Index least, Visit& visit) {
    for (const IdPath* path = top;;) {
      for (Prefix* each = path->prefixes; each != nullptr; each = each->next) {
        least = visit(*each, common);
        if (least >= common) return least;
      }
      Index next = 0;
      for (; next == path->branches.size(); path = path->parent) {
        if (path == top) return least;
        next = path->parent->first_branch(path->key) + 1;
      }
      path = path->branches[next].path;
    }
  }

  IdPath& add_path(IdPath& parent, const IdPath::Key& key, Index room) {
    Buffer<std::int32_t> ids;
    ids.reserve(room);
    parent.branches.reserve(parent.branches.size() + 1);
    auto* const path = new (std::nothrow) IdPath{&parent, key, std::move(ids)};
    if (path == nullptr) refuse_memory(sizeof(IdPath));
    parent.branches.insert(parent.first_branch(key), {key, path});
    bytes_ += path_bytes(0);
    return *path;
  }

  static void add_to_list(Prefix& prefix, IdPath& path) {
    prefix.previous = nullptr;
    prefix.next = std::exchange(path.prefixes, &prefix);
    if (prefix.next != nullptr) prefix.next->previous = &prefix;
  }

  void link(Prefix& prefix, IdPath& path) {
    add_to_list(prefix, path);
    if (prefix.is_needed) count_user(&path, 1);
  }

  void unlink(const Prefix& prefix) {
    IdPath& path = *prefix.place.path;
    (prefix.previous == nullptr ? path.prefixes : prefix.previous->next) = prefix.next;
    if (prefix.next != nullptr) prefix.next->previous = prefix.previous;
    if (prefix.is_needed) count_user(&path, -1);
  }

  /// For a place that a prefix has left.
  void prune(IdPlace left) {
    IdPath* path = left.path;
    while (path != &top_ && path->prefixes == nullptr && path->branches.size() == 0) {
      IdPath* const parent = path->parent;
      const Index number = parent->first_branch(path->key);
      parent->branches.erase({number, number + 1});
      parent->branches.shrink();
      bytes_ -= path_bytes(path->ids.size());
      left.length = path->start();
      delete std::exchange(path, parent);
    }
    if (path == &top_ || left.length < path->end()) return;
    const Index branches = path->branches.size();
    Index end = branches == 0 ? path->start() : path->branches[branches - 1].key.position;
    for (const Prefix* each = path->prefixes; each != nullptr && end < path->end();
         each = each->next) {
      end = greater(end, each->place.length);
    }
    count_ids(*path, end - path->end());
    path->ids.erase({end - path->start(), path->ids.size()});
    path->ids.shrink();
    if (branches > 0 && path->branches[branches - 1].key.position == end) join_last_branch(*path);
  }

  /// Appends the branch at a path's end to that path, so that a sequence does not gain a path with
  /// each fork that it outlives. Without the memory, it leaves the two as they are.
  void join_last_branch(IdPath& path) {
    IdPath* const branch = path.branches[path.branches.size() - 1].path;
    if (!path.ids.try_reserve(path.ids.size() + branch->ids.size()) ||
        !path.branches.try_reserve(path.branches.size() + branch->branches.size())) {
      return;
    }
    path.branches.pop();
    if (branch->users > 0) {
      used_paths_.add(-1, branch->ids.size());
      path.users += branch->users - 1;
    }
    bytes_ -= path_bytes(branch->ids.size());
    for (const std::int32_t id : branch->ids.span()) path.ids.add(id);
    count_ids(path, branch->ids.size());
    for (const IdPath::Branch& each : branch->branches.span()) {
      path.branches.add(each).path->parent = &path;
    }
    while (branch->prefixes != nullptr) {
      Prefix& each = *std::exchange(branch->prefixes, branch->prefixes->next);
      each.place.path = &path;
      add_to_list(each, path);
    }
    delete branch;
  }

  void count_ids(const IdPath& path, Index more) {
    bytes_ += more * id_bytes;
    if (path.users > 0) used_paths_.ids += more;
  }

  void count_user(IdPath* path, Index change) {
    for (; path != &top_; path = path->parent) {
      const bool had_users = path->users > 0;
      path->users += change;
      if (had_users && path->users > 0) return;
      used_paths_.add(change, path->ids.size());
    }
  }

  IdPath top_;  // its branches are the scopes
  Index bytes_ = 0;
  Total needed_;      // prefixes
  Total used_paths_;  // those that have users
};

}  // namespace kvattn::detail::inline KVATTN_ABI
