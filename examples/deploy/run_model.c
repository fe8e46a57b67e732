// Runs a saved model with only the runtime.
//
//   run_model MODEL.tdl FOLDER [FILE SHAPE]...
//   run_model detr.tdl results pixels.bin 1,3,800,1066
//
// Each input is a file of raw row-major elements, and its shape. Output i goes to FOLDER/i.bin, and its shape and name
// to line i of the standard output.

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <treadle/treadle.h>

static void require(int condition, const char* place, const char* cause) {
  if (condition) return;
  fprintf(stderr, "%s: %s\n", place, cause ? cause : treadle_last_error());
  exit(1);
}

static size_t bytes_of(const TreadleTensor* tensor) {
  size_t bytes = (tensor->dtype.bits + 7) / 8;
  for (int axis = 0; axis < tensor->ndim; ++axis) bytes *= (size_t)tensor->shape[axis];
  return bytes;
}

static TreadleTensor read_input(const char* path, char* sizes, TreadleDType dtype) {
  enum { kMostAxes = 32 };
  int64_t* shape = calloc(kMostAxes, sizeof *shape);
  require(shape != NULL, path, "out of memory");
  TreadleTensor tensor = {.device = {TREADLE_CPU, 0}, .dtype = dtype, .shape = shape};
  for (char* end = sizes; *end != '\0'; sizes = end + 1) {
    const int64_t size = strtoll(sizes, &end, 10);
    require(end != sizes && size >= 0 && tensor.ndim < kMostAxes, path, "its shape is not like 1,3,224,224");
    shape[tensor.ndim++] = size;
  }
  const size_t bytes = bytes_of(&tensor);
  tensor.data = malloc(bytes + 1);
  FILE* file = fopen(path, "rb");
  require(tensor.data && file, path, "cannot read the file");
  require(fread(tensor.data, 1, bytes + 1, file) == bytes, path, "its size does not fit its shape");
  fclose(file);
  return tensor;
}

static void write_output(const char* folder, size_t number, const TreadleTensor* tensor, const char* name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%zu.bin", folder, number);
  FILE* file = fopen(path, "wb");
  const size_t bytes = bytes_of(tensor);
  require(file && fwrite(tensor->data, 1, bytes, file) == bytes && fclose(file) == 0, path, "cannot write the file");
  for (int axis = 0; axis < tensor->ndim; ++axis) printf("%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
  printf(" %s\n", name);
}

int main(int argc, char** argv) {
  require(argc >= 3, "usage", "run_model MODEL.tdl FOLDER [FILE SHAPE]...");
  TreadleModel* model = treadle_load(argv[1], NULL);
  require(model != NULL, "treadle_load", NULL);

  const size_t count = treadle_input_count(model);
  require((size_t)argc == 3 + (2 * count), "usage", "give a file and a shape for each of the model's inputs");
  TreadleTensor* inputs = calloc(count + 1, sizeof *inputs);
  require(inputs != NULL, argv[1], "out of memory");
  for (size_t i = 0; i < count; ++i)
    inputs[i] = read_input(argv[3 + (2 * i)], argv[4 + (2 * i)], treadle_input(model, i)->dtype);

  const TreadleRunOptions options = {.size = sizeof options, .timeout = 600};
  TreadleResults* results = treadle_run(model, inputs, count, &options);
  require(results != NULL, "treadle_run", NULL);
  for (size_t i = 0; i < treadle_output_count(model); ++i)
    write_output(argv[2], i, treadle_result(results, i), treadle_output(model, i)->name);

  treadle_results_free(results);
  treadle_model_free(model);
  for (size_t i = 0; i < count; ++i) {
    free(inputs[i].data);
    free((void*)inputs[i].shape);
  }
  free(inputs);
  return 0;
}
