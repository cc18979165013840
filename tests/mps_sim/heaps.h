// The memory of the simulated device, which follows the rules of torch's allocator for Metal. Tensors are cut
// out of heaps, the cap counts each heap whole, and heaps are sized to fit only past the low watermark.
//
// Heaps are shared mappings. Linux counts those apart, which lets the simulated host leave them out of RSS.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace metal {

constexpr size_t MiB = 1 << 20, GiB = 1 << 30, ALIGNMENT = 256;

inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

inline double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text ? strtod(text, nullptr) : otherwise;
}

inline std::string in_words(size_t size) {
  if (size <= 1024) return std::to_string(size) + " bytes";
  const size_t unit = size > GiB ? GiB : size > MiB ? MiB : 1024;
  char text[40];
  snprintf(text, sizeof text, "%.2f %ciB", double(size) / unit, unit == GiB ? 'G' : unit == MiB ? 'M' : 'K');
  return text;
}

struct Heap {
  char* start;
  size_t size;
  bool for_small_tensors;
  std::map<size_t, size_t> gaps;  // from offset to size

  bool is_empty() const { return gaps.size() == 1 && gaps.begin()->second == size; }
};

struct Buffer {
  Heap* heap;
  size_t offset, size, requested;

  void* data() const { return heap->start + offset; }
};

class Allocator {
 public:
  // As on a Mac, the variables are read once, when the allocator is first used.
  const size_t recommended = setting("MPS_SIM_MEMORY", sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE) / 3 * 2);
  double high_ratio = setting("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.7);
  const double low_ratio = setting("PYTORCH_MPS_LOW_WATERMARK_RATIO", 1.4);
  size_t used = 0, peak = 0, reserved = 0;

  Buffer* allocate(size_t requested) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (!has_valid_ratios_) throw std::runtime_error("invalid low watermark ratio " + std::to_string(low_ratio));
    if (requested >= recommended) throw std::runtime_error("Invalid buffer size: " + in_words(requested));
    const size_t size = round_up(requested ? requested : 1, ALIGNMENT);
    const bool under_pressure = low_ratio > 0 && reserved + MiB > low_ratio * recommended;
    // The request is held against the cap even if a heap has room for it. The size of a new heap is not.
    if (passes_cap(size)) drop_empty_heaps();
    if (passes_cap(size)) throw std::runtime_error(out_of_memory(size));
    Buffer* buffer = cut(size);
    if (!buffer) {
      if (under_pressure && size > MiB) drop_empty_heaps();
      add_heap(size, under_pressure);
      buffer = cut(size);
    }
    buffer->requested = requested;
    if ((used += requested) > peak) peak = used;
    return buffer;
  }

  void release(Buffer* buffer) {
    std::lock_guard<std::mutex> lock(mutex_);
    auto& gaps = buffer->heap->gaps;
    auto gap = gaps.emplace(buffer->offset, buffer->size).first;
    const auto join_next = [&gaps](auto first) {
      const auto next = std::next(first);
      if (next != gaps.end() && first->first + first->second == next->first) {
        first->second += next->second;
        gaps.erase(next);
      }
    };
    join_next(gap);
    if (gap != gaps.begin()) join_next(std::prev(gap));
    used -= buffer->requested;
    delete buffer;
  }

  void empty_cache() {
    std::lock_guard<std::mutex> lock(mutex_);
    drop_empty_heaps();
  }

 private:
  const bool has_valid_ratios_ = low_ratio <= (high_ratio > 0 ? high_ratio : 2.0);
  std::list<Heap> heaps_;
  std::mutex mutex_;

  bool passes_cap(size_t size) const { return high_ratio > 0 && reserved + size > high_ratio * recommended; }

  // From the smallest gap that is large enough; null if there is none.
  Buffer* cut(size_t size) {
    Heap* best = nullptr;
    size_t offset = 0, room = 0;
    for (auto& heap : heaps_) {
      if (heap.for_small_tensors != (size <= MiB)) continue;
      for (const auto& gap : heap.gaps) {
        if (gap.second >= size && (!best || gap.second < room)) best = &heap, offset = gap.first, room = gap.second;
      }
    }
    if (!best) return nullptr;
    best->gaps.erase(offset);
    if (room > size) best->gaps.emplace(offset + size, room - size);
    return new Buffer{best, offset, size, 0};
  }

  void add_heap(size_t request, bool under_pressure) {
    size_t size = round_up(request, 2 * MiB);
    if (request <= MiB) size = 8 * MiB;
    else if (request < 10 * MiB) size = 32 * MiB;
    else if (request < GiB / 2 && !under_pressure) size = GiB;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::runtime_error(out_of_memory(request));
    heaps_.push_back({static_cast<char*>(start), size, request <= MiB, {{0, size}}});
    reserved += size;
  }

  void drop_empty_heaps() {
    heaps_.remove_if([this](const Heap& heap) {
      if (!heap.is_empty()) return false;
      munmap(heap.start, heap.size);
      reserved -= heap.size;
      return true;
    });
  }

  std::string out_of_memory(size_t size) const {
    return "MPS backend out of memory (MPS allocated: " + in_words(reserved) +
           ", other allocations: 0 bytes, max allowed: " + in_words(high_ratio * recommended) +
           "). Tried to allocate " + in_words(size) +
           " on shared pool. Use PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable upper limit for memory "
           "allocations (may cause system failure).";
  }
};

// Never destroyed, since tensors are still freed while the process exits.
inline Allocator& allocator() {
  static auto* instance = new Allocator;
  return *instance;
}

}  // namespace metal
