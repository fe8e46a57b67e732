// Treadle's C API: loads a compiled model (.tdl), describes it, and runs it.
//
// libtreadle_runtime has everything here but treadle_compile. libtreadle has all of it, and needs LLVM. Link one of
// them.
//
// A function that fails returns NULL, a status other than 0 or a count of 0, and treadle_last_error says why. Threads
// may share a model. An options struct may be NULL; else zero it, set its `size` to its sizeof, and then the fields
// that you need.

#ifndef TREADLE_TREADLE_H
#define TREADLE_TREADLE_H

#include <stddef.h>
#include <stdint.h>

#define TREADLE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C.

/// DLPack's commonest type codes. Its codes for floats of 8, 6 and 4 bits work too.
enum { TREADLE_INT = 0, TREADLE_UINT = 1, TREADLE_FLOAT = 2, TREADLE_BFLOAT = 4, TREADLE_BOOL = 6 };
/// DLPack's device types.
enum { TREADLE_CPU = 1, TREADLE_CUDA = 2, TREADLE_OPENCL = 4 };

/// float32 is {TREADLE_FLOAT, 32, 1}, and bool {TREADLE_BOOL, 8, 1}. An element of under 8 bits takes a whole byte,
/// as with DLPack's flag for padded types.
typedef struct TreadleDType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} TreadleDType;

typedef struct TreadleDevice {
  int32_t type;
  int32_t id;
} TreadleDevice;

/// Laid out as DLPack's DLTensor.
typedef struct TreadleTensor {
  void* data;            ///< With OpenCL, a cl_mem.
  TreadleDevice device;  ///< {TREADLE_CPU, 0}, or a GPU of the kind that the model was compiled for.
  int32_t ndim;
  TreadleDType dtype;
  const int64_t* shape;
  const int64_t* strides;  ///< In elements. NULL means row-major.
  uint64_t byte_offset;
} TreadleTensor;

/// An input or output. It lives as long as its model, and may gain fields at its end.
typedef struct TreadleTensorInfo {
  const char* name;
  TreadleDType dtype;
  int32_t ndim;
  const int64_t* shape;          ///< -1 where the size varies.
  const char* const* dim_names;  ///< What each size that varies is called; "" for the others.
} TreadleTensorInfo;

typedef struct TreadleLoadOptions {
  size_t size;
  int64_t threads;            ///< For each call. 0 is one for each core that the process may use.
  int64_t memory_limit;       ///< The most bytes that one call may allocate. 0 is all that the process may.
  int64_t skip_weight_check;  ///< If not 0, damaged weights go unnoticed.
  /// If not 0, treadle_load shares the file's pages with other processes, and does not copy them. The file may then be
  /// replaced by renaming, but not written to. With skip_weight_check, no weights are read until a call needs them.
  int64_t map_file;
} TreadleLoadOptions;

typedef struct TreadleRunOptions {
  size_t size;
  double timeout;  ///< In seconds. 0 is none.
  /// NULL, or an entry for each output: NULL, or your own array of the result's dtype and shape, to be filled.
  /// No two of their elements may share memory, but one of them may be an input too.
  const TreadleTensor* const* out;
  /// A CUstream or a cl_command_queue for the call's work, which on the GPU may not have ended when the call returns.
  /// With NULL it has. A later call on another stream, or with none, waits for any of the results that it is given.
  void* stream;
} TreadleRunOptions;

typedef struct TreadleCompileOptions {
  size_t size;
  const char* target;     ///< NULL is "native". Commas divide several.
  const char* precision;  ///< NULL is "float32".
  const char* weights;    ///< NULL, "int8" or "int4".
  size_t dim_count;       ///< Pins so many symbolic dimensions, by name.
  const char* const* dim_names;
  const int64_t* dim_sizes;
  const char* tuning;   ///< NULL, or a file of tuning records. Stale ones are skipped.
  const char* padding;  ///< NULL, or the input that is 0 at padded tokens.
  size_t state_count;   ///< So many inputs are state, each with the output that is its next value.
  const char* const* state_inputs;
  const char* const* state_outputs;
  int64_t find_state;  ///< If not 0, the inputs and outputs that have the usual names for state are paired too.
} TreadleCompileOptions;

typedef struct TreadleModel TreadleModel;
typedef struct TreadleResults TreadleResults;
typedef struct TreadleState TreadleState;

// NOLINTEND(modernize-use-using, performance-enum-size)

/// As "0.1.0".
TREADLE_API const char* treadle_version(void);
/// The cause of this thread's last failure. It is valid until the next one.
TREADLE_API const char* treadle_last_error(void);

/// Reads a file and checks it. It holds native code, so load only files that you trust.
TREADLE_API TreadleModel* treadle_load(const char* path, const TreadleLoadOptions* options);
/// The same from the bytes of a file, which are copied.
TREADLE_API TreadleModel* treadle_load_bytes(const void* bytes, size_t size, const TreadleLoadOptions* options);
/// Compiles an ONNX file. A model for another kind of CPU can be saved, but not run.
TREADLE_API TreadleModel* treadle_compile(const char* path, const TreadleCompileOptions* options,
                                          const TreadleLoadOptions* load_options);
/// If it fails, what was at `path` is untouched. It refuses to replace the model's source, or any other file that is
/// neither a compiled model nor named *.tdl.
TREADLE_API int treadle_save(const TreadleModel* model, const char* path);
/// No call of the model may be running, and no state of it be left. Its results stay valid. NULL is allowed.
TREADLE_API void treadle_model_free(TreadleModel* model);

TREADLE_API size_t treadle_input_count(const TreadleModel* model);
TREADLE_API size_t treadle_output_count(const TreadleModel* model);
TREADLE_API const TreadleTensorInfo* treadle_input(const TreadleModel* model, size_t index);
TREADLE_API const TreadleTensorInfo* treadle_output(const TreadleModel* model, size_t index);
/// A value of the source model's metadata; NULL if it has no such key.
TREADLE_API const char* treadle_metadata(const TreadleModel* model, const char* key);

/// Takes the inputs in the model's order, and only reads them. The results are on a GPU if an input is.
TREADLE_API TreadleResults* treadle_run(const TreadleModel* model, const TreadleTensor* inputs, size_t input_count,
                                        const TreadleRunOptions* options);
/// A row-major output, valid until the results are freed; or the array that `out` gave for it.
TREADLE_API const TreadleTensor* treadle_result(const TreadleResults* results, size_t index);
/// NULL is allowed.
TREADLE_API void treadle_results_free(TreadleResults* results);

// A model with state, such as a cache of keys, runs through a TreadleState. Its inputs and outputs do not list that.
// Many states may share a model, but each serves one thread at a time. Whatever fails leaves a state as it was.

TREADLE_API TreadleState* treadle_start(const TreadleModel* model);
/// Gives one of its tensors a value, as the source model's input of this name takes it.
TREADLE_API int treadle_state_set(TreadleState* state, const char* name, const TreadleTensor* value);
/// As treadle_run.
TREADLE_API TreadleResults* treadle_state_run(TreadleState* state, const TreadleTensor* inputs, size_t input_count,
                                              const TreadleRunOptions* options);
/// How many rows it has grown to, such as tokens. -1 if this fails.
TREADLE_API int64_t treadle_state_length(const TreadleState* state);
/// Drops the rows from `length` on.
TREADLE_API int treadle_state_truncate(TreadleState* state, int64_t length);
/// A copy that goes on by itself.
TREADLE_API TreadleState* treadle_state_fork(const TreadleState* state);
/// Makes it as treadle_start gave it.
TREADLE_API int treadle_state_reset(TreadleState* state);
/// NULL is allowed.
TREADLE_API void treadle_state_free(TreadleState* state);

#ifdef __cplusplus
}
#endif

#undef TREADLE_API

#endif  // TREADLE_TREADLE_H
