// `slots.py`'s `write_pages`. It copies bytes, and so serves every dtype.
#include "npujax/_cpu/vector.h"

namespace npujax {
namespace {

void WritePages(const Call& call) {
  const Array pages = call["pages"], rows = call["rows"], slots = call["slots"];
  const int64_t item_bytes = call.Size("item_bytes");
  const int64_t row_bytes = rows.size / slots.size * item_bytes;
  const int64_t slot_count = pages.size * item_bytes / row_bytes;
  char* written = static_cast<char*>(call["new_pages"].data);
  if (written != pages.data) std::memcpy(written, pages.data, pages.size * item_bytes);
  // On one thread, so that a slot which is named twice holds one whole row.
  for (int64_t t = 0; t < slots.size; ++t) {
    const int64_t slot = slots.As<int32_t>()[t];
    if (slot < 0 || slot >= slot_count) continue;
    std::memcpy(written + slot * row_bytes, static_cast<char*>(rows.data) + t * row_bytes,
                row_bytes);
  }
}

const Kernel kWritePages("write_pages", WritePages);

}  // namespace
}  // namespace npujax
