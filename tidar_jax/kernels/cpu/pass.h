// The tokens of a pass that are not padding, grouped by segment. Padding costs no arithmetic.
#pragma once

#include <algorithm>
#include <vector>

#include "paged.h"

namespace tidar {

// As model/layout.py and model/cache describe them.
struct Layout {
  const int32_t* segment;  // [entries]; below 0 for padding
  const int32_t* index;    // [entries]: within its segment
  const int32_t* position;  // [segments, width]
  const bool* attention_mask;        // [segments, width, width]
  const int32_t* tables;   // [segments, table_len]
  const int32_t* length;   // [segments]
  int64_t entries, width, real_len, table_len, pages;
};

struct Pass {
  const Layout layout;
  std::vector<int32_t> entry, index;  // for each token
  std::vector<Segment> segments;

  explicit Pass(const Layout& l) : layout(l) {
    for (int32_t i = 0; i < l.entries; ++i) {
      if (l.segment[i] >= 0) entry.push_back(i);
    }
    std::stable_sort(entry.begin(), entry.end(), [&](int a, int b) { return l.segment[a] < l.segment[b]; });
    for (size_t t = 0; t < entry.size(); ++t) {
      const int64_t s = l.segment[entry[t]];
      if (!t || s != l.segment[entry[t - 1]]) {
        // A prefix ends where its table does, so that no table leads outside the pool.
        int64_t length = 0;
        while (length < l.length[s] && Slot(s, length) >= 0) length += kPageSize;
        length = std::min<int64_t>(length, std::max(l.length[s], 0));
        segments.push_back({l.tables + s * l.table_len, length, l.attention_mask + s * l.width * l.width,
                            l.position + s * l.width, static_cast<int64_t>(t), 0});
      }
      index.push_back(l.index[entry[t]]);
      ++segments.back().tokens;
    }
  }

  bool IsReal(int64_t token) const { return index[token] < layout.real_len; }

  // Where in the pool a token's key and value go. Below 0 for a mask, or where it has no page.
  int64_t SlotOf(int64_t token) const {
    const int64_t s = layout.segment[entry[token]];
    return IsReal(token) ? Slot(s, layout.length[s] + index[token]) : -1;
  }

 private:
  int64_t Slot(int64_t segment, int64_t position) const {
    if (position < 0 || position / kPageSize >= layout.table_len) return -1;
    const int64_t page = layout.tables[segment * layout.table_len + position / kPageSize];
    return page < 0 || page >= layout.pages ? -1 : page * kPageSize + position % kPageSize;
  }
};

}  // namespace tidar
