// Attention a block of keys at a time, with a running softmax, as in FlashAttention (Dao et al.,
// arXiv 2205.14135). It never holds more scores than those of one block.
#pragma once

#include "prelude.h"

JQ_BEGIN(JQ_FEATURES)

// Each builds on those before it.
#include "exponential.h"
#include "cache_reader.h"
#include "score_steps.h"
#include "attention_few_rows.h"
#include "attention_many_rows.h"

JQ_END

void jaxquant::JQ_ISA::Attend(const Attention& attention, const Workers& workers) {
  if (attention.rows <= kMostFewRows) return AttendFewRows(attention, workers);
  AttendManyRows(attention, workers);
}
