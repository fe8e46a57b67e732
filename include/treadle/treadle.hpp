// Treadle's C++20 API: treadle.h with ownership and exceptions. Only `compile` needs libtreadle; the rest is also in
// libtreadle_runtime.

#ifndef TREADLE_TREADLE_HPP
#define TREADLE_TREADLE_HPP

#include <treadle/treadle.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace treadle {
inline namespace v1 {

/// Any failure. The message names the place and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class T>
  requires std::is_arithmetic_v<T>
constexpr TreadleDType dtype_of() {
  constexpr int kCode = std::is_same_v<std::remove_cv_t<T>, bool> ? TREADLE_BOOL
                        : std::is_floating_point_v<T>             ? TREADLE_FLOAT
                        : std::is_signed_v<T>                     ? TREADLE_INT
                                                                  : TREADLE_UINT;
  return {kCode, 8 * sizeof(T), 1};
}

/// A row-major array. Either it views your memory, or it is a result, and keeps its own alive.
class Tensor {
 public:
  Tensor(const void* data, TreadleDType dtype, std::vector<int64_t> shape)
      : data_(data), dtype_(dtype), shape_(std::move(shape)) {}
  template <class T>
  Tensor(const T* data, std::vector<int64_t> shape) : Tensor(data, dtype_of<T>(), std::move(shape)) {}

  const void* data() const { return data_; }
  TreadleDType dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }

  /// Throws unless `T` is the dtype.
  template <class T>
  std::span<const T> elements() const {
    if (dtype_.code != dtype_of<T>().code || dtype_.bits != dtype_of<T>().bits)
      throw Error("the tensor's elements are not of the type that was asked for");
    size_t count = 1;
    for (const int64_t size : shape_) count *= static_cast<size_t>(size);
    return {static_cast<const T*>(data_), count};
  }

 private:
  friend class Model;

  const void* data_;
  TreadleDType dtype_;
  std::vector<int64_t> shape_;
  std::shared_ptr<TreadleResults> owner_;
};

/// See `TreadleLoadOptions`.
struct LoadOptions {
  int64_t threads = 0;
  int64_t memory_limit = 0;
  bool check_weights = true;
  bool map_file = false;
};

/// See `TreadleCompileOptions`.
struct CompileOptions {
  std::string target = "native";
  std::string precision = "float32";
  std::string weights = {};
  std::map<std::string, int64_t> dims = {};
  std::string tuning = {};
  std::string padding = {};
  std::map<std::string, std::string> state = {};  ///< From inputs to outputs.
  bool find_state = false;
};

struct RunOptions {
  double timeout = 0;  ///< In seconds. 0 is none.
};

class State;

/// Copies share the model, and so may threads.
class Model {
 public:
  /// The file holds native code, so load only what you trust.
  static Model load(const std::string& path, const LoadOptions& options = {}) {
    const TreadleLoadOptions plain = to_c(options);
    return Model(treadle_load(path.c_str(), &plain));
  }

  /// From an ONNX file.
  static Model compile(const std::string& path, const CompileOptions& options = {}, const LoadOptions& load = {}) {
    std::vector<const char*> names;
    std::vector<int64_t> sizes;
    for (const auto& [name, size] : options.dims) {
      names.push_back(name.c_str());
      sizes.push_back(size);
    }
    std::vector<const char*> inputs;
    std::vector<const char*> outputs;
    for (const auto& [input, output] : options.state) {
      inputs.push_back(input.c_str());
      outputs.push_back(output.c_str());
    }
    const TreadleCompileOptions plain{
        sizeof plain,  options.target.c_str(), options.precision.c_str(), options.weights.c_str(), names.size(),
        names.data(),  sizes.data(),           options.tuning.c_str(),    options.padding.c_str(), inputs.size(),
        inputs.data(), outputs.data(),         options.find_state ? 1 : 0};
    const TreadleLoadOptions plain_load = to_c(load);
    return Model(treadle_compile(path.c_str(), &plain, &plain_load));
  }

  void save(const std::string& path) const { check(treadle_save(get(), path.c_str()) == 0); }

  size_t input_count() const { return treadle_input_count(get()); }
  size_t output_count() const { return treadle_output_count(get()); }
  const TreadleTensorInfo& input(size_t index) const { return *checked(treadle_input(get(), index)); }
  const TreadleTensorInfo& output(size_t index) const { return *checked(treadle_output(get(), index)); }

  std::optional<std::string> metadata(const std::string& key) const {
    const char* value = treadle_metadata(get(), key.c_str());
    return value ? std::optional<std::string>(value) : std::nullopt;
  }

  /// Inputs and results are in the model's order.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const RunOptions& options = {}) const {
    return run_by(treadle_run, get(), inputs, options);
  }

  /// For a model that has state, which cannot run without one.
  State start() const;

  /// For the C API.
  const TreadleModel* get() const { return model_.get(); }

 private:
  friend class State;

  template <class Run, class Handle>
  std::vector<Tensor> run_by(Run run, Handle* handle, const std::vector<Tensor>& inputs,
                             const RunOptions& options) const {
    std::vector<TreadleTensor> views;
    for (const Tensor& input : inputs) views.push_back(to_c(input));
    const TreadleRunOptions plain{sizeof plain, options.timeout, nullptr, nullptr};
    const std::shared_ptr<TreadleResults> owner(checked(run(handle, views.data(), views.size(), &plain)),
                                                treadle_results_free);
    std::vector<Tensor> results;
    for (size_t i = 0; i < output_count(); ++i) {
      const TreadleTensor& result = *treadle_result(owner.get(), i);
      results.emplace_back(result.data, result.dtype, std::vector(result.shape, result.shape + result.ndim)).owner_ =
          owner;
    }
    return results;
  }

  static TreadleTensor to_c(const Tensor& tensor) {
    return {const_cast<void*>(tensor.data_),
            {TREADLE_CPU, 0},
            static_cast<int32_t>(tensor.shape_.size()),
            tensor.dtype_,
            tensor.shape_.data(),
            nullptr,
            0};
  }

  static void check(bool has_succeeded) {
    if (!has_succeeded) throw Error(treadle_last_error());
  }

  explicit Model(TreadleModel* model) : model_(checked(model), treadle_model_free) {}

  template <class T>
  static T* checked(T* result) {
    check(result != nullptr);
    return result;
  }

  static TreadleLoadOptions to_c(const LoadOptions& options) {
    return {sizeof(TreadleLoadOptions), options.threads, options.memory_limit, options.check_weights ? 0 : 1,
            options.map_file};
  }

  std::shared_ptr<TreadleModel> model_;
};

/// What one series of calls keeps. It keeps its model alive. See `TreadleState`.
class State {
 public:
  void set(const std::string& name, const Tensor& value) {
    const TreadleTensor view = Model::to_c(value);
    Model::check(treadle_state_set(get(), name.c_str(), &view) == 0);
  }

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const RunOptions& options = {}) {
    return model_.run_by(treadle_state_run, get(), inputs, options);
  }

  int64_t length() const {
    const int64_t rows = treadle_state_length(state_.get());
    Model::check(rows >= 0);
    return rows;
  }

  void truncate(int64_t length) { Model::check(treadle_state_truncate(get(), length) == 0); }
  State fork() const { return {model_, treadle_state_fork(state_.get())}; }
  void reset() { Model::check(treadle_state_reset(get()) == 0); }

  /// For the C API.
  TreadleState* get() { return state_.get(); }

 private:
  friend class Model;

  State(Model model, TreadleState* state)
      : model_(std::move(model)), state_(Model::checked(state), treadle_state_free) {}

  Model model_;
  std::unique_ptr<TreadleState, void (*)(TreadleState*)> state_;
};

inline State Model::start() const { return {*this, treadle_start(get())}; }

}  // namespace v1
}  // namespace treadle

#endif  // TREADLE_TREADLE_HPP
