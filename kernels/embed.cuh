// embed: output = base + the sum of one row from each table. A block serves one batch row. Limited by latency, so a
// thread has all of its loads in flight together.
#pragma once
#include "row.cuh"

constexpr int MAX_TERMS = 32;

struct Term {
  const u8* table;
  u64 cell;
};

struct EmbedArguments {
  Batch batch;
  View base;  // may be null
  View output;
  const Term* terms;
  u32 term_count;
  u32 columns;
  u32 value_bytes;  // 2 for bf16 tables, 4 for f32
  u32 unused;
};

DEVICE float4 table_values(const u8* table_row, u32 column, u32 value_bytes) {
  if (!table_row) return make_float4(0.0f, 0.0f, 0.0f, 0.0f);
  if (value_bytes == 4) return *(const float4*)(table_row + 4 * column);
  uint2 pairs = *(const uint2*)(table_row + 2 * column);
  return make_float4(low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y));
}

// Serves every `parts`-th run of columns.
DEVICE void embed_row(const EmbedArguments& op, u8* memory, u32 row, u32 part, u32 parts) {
  if (op.batch.position(row) < 0) return;
  const u8** table_rows = (const u8**)memory;
  if (threadIdx.x < MAX_TERMS) {
    Term term = op.terms[min(threadIdx.x, op.term_count - 1)];
    int token = threadIdx.x < op.term_count ? op.batch.rows[row].cells[term.cell] : UNSET;
    table_rows[threadIdx.x] = token < 0 ? nullptr : term.table + (u64)token * op.columns * op.value_bytes;
  }
  __syncthreads();
  for (u32 column = 4 * (part * blockDim.x + threadIdx.x); column < op.columns; column += 4 * parts * blockDim.x) {
    float4 sum = table_values(op.base.first_row ? op.base.bytes(row) : nullptr, column, 4);
    for (u32 first = 0; first < op.term_count; first += 8) {
      float4 values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = table_values(table_rows[first + i], column, op.value_bytes);
#pragma unroll
      for (int i = 0; i < 8; ++i) add(sum, values[i]);
    }
    *(float4*)(op.output.floats(row) + column) = sum;
  }
}
