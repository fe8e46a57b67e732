// Continues a text with a language model that was saved by treadle.transformers.compile(model).step.save(path).
//
//   generate MODEL.tdl COUNT TOKEN...
//   generate smollm2.tdl 20 504 3575 282 4649 314
//
// It prints the COUNT likeliest tokens that follow, one to a line. A tokenizer turns those into text.

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <treadle/treadle.h>

enum { kMostTokens = 8192, kMostInputs = 4 };

static void require(int condition, const char* place, const char* cause) {
  if (condition) return;
  fprintf(stderr, "%s: %s\n", place, cause ? cause : treadle_last_error());
  exit(1);
}

static int64_t parse_number(const char* text) {
  char* end = NULL;
  const int64_t number = strtoll(text, &end, 10);
  require(end != text && *end == '\0' && number >= 0, text, "it is not a whole number");
  return number;
}

// Feeds the tokens from `first` up to `end`, and returns the likeliest next one.
static int64_t feed(const TreadleModel* model, TreadleState* state, int64_t* tokens, int64_t first, int64_t end) {
  static int64_t ones[kMostTokens];
  static int64_t positions[kMostTokens];
  for (int64_t i = first; i < end; ++i) {
    ones[i] = 1;
    positions[i] = i;
  }
  int64_t last = end - first - 1;
  const int64_t new_shape[] = {1, end - first};
  const int64_t whole_shape[] = {1, end};

  TreadleTensor inputs[kMostInputs];
  const size_t count = treadle_input_count(model);
  require(count <= kMostInputs, "the model", "it is not a decoder's step");
  for (size_t i = 0; i < count; ++i) {
    const TreadleTensorInfo* info = treadle_input(model, i);
    inputs[i] = (TreadleTensor){tokens + first, {TREADLE_CPU, 0}, 2, {TREADLE_INT, 64, 1}, new_shape, NULL, 0};
    if (strcmp(info->name, "position_ids") == 0) inputs[i].data = positions + first;
    if (strcmp(info->name, "attention_mask") == 0) {
      inputs[i].data = ones;
      inputs[i].shape = whole_shape;
    }
    if (strcmp(info->name, "logits_to_keep") == 0) {
      inputs[i].data = &last;
      inputs[i].ndim = 1;
    }
  }

  TreadleResults* results = treadle_state_run(state, inputs, count, NULL);
  require(results != NULL, "treadle_state_run", NULL);
  const TreadleTensor* result = treadle_result(results, 0);
  require(result->ndim == 3 && result->dtype.bits == 32, "the model", "it gives no logits");
  const float* logits = result->data;
  int64_t best = 0;
  for (int64_t word = 1; word < result->shape[2]; ++word) best = logits[word] > logits[best] ? word : best;
  treadle_results_free(results);
  return best;
}

int main(int argc, char** argv) {
  static int64_t tokens[kMostTokens];
  require(argc >= 4, "usage", "generate MODEL.tdl COUNT TOKEN...");
  const int64_t prompt = argc - 3;
  const int64_t count = parse_number(argv[2]);
  require(count <= kMostTokens - prompt, argv[2], "the text would be too long");
  for (int i = 0; i < prompt; ++i) tokens[i] = parse_number(argv[3 + i]);

  TreadleModel* model = treadle_load(argv[1], NULL);
  require(model != NULL, "treadle_load", NULL);
  TreadleState* state = treadle_start(model);
  require(state != NULL, "treadle_start", NULL);
  for (int64_t end = prompt; end < prompt + count; ++end) {
    tokens[end] = feed(model, state, tokens, treadle_state_length(state), end);
    printf("%" PRId64 "\n", tokens[end]);
    fflush(stdout);
  }
  treadle_state_free(state);
  treadle_model_free(model);
  return 0;
}
