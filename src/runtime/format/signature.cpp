#include "runtime/format/signature.h"

#include <algorithm>
#include <array>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "support/cpu.h"
#include "support/error.h"
#include "support/limits.h"
#include "support/text.h"

namespace treadle {
namespace {

using protozero::pbf_reader;
using protozero::pbf_writer;
using protozero::tag_and_type;

enum SignatureField : uint8_t {
  kTarget = 1,
  kInput,
  kOutput,
  kKernel,
  kMetadata,
  kDefaultedInput,
  kExternal,
  kCpuFeature,
  kDevice,
  kGpuKernel,
  kGpuCode,
  kRemark,
  kState
};
enum EntryField : uint8_t { kName = 1, kNumber, kItem, kOtherItem };

void write_tensor(pbf_writer out, const TensorInfo& tensor) {
  out.add_string(kName, tensor.name);
  out.add_sint64(kNumber, static_cast<int64_t>(tensor.dtype));
  for (const EntryField field : {kItem, kOtherItem}) {
    for (const Dimension& dimension : field == kItem ? tensor.shape : tensor.sparse_shape) {
      pbf_writer item(out, field);
      item.add_string(kName, dimension.name);
      item.add_sint64(kNumber, dimension.size);
    }
  }
}

void write_list(pbf_writer out, const std::string& name, const std::vector<std::string>& items, int64_t number = 0) {
  out.add_string(kName, name);
  if (number != 0) out.add_sint64(kNumber, number);
  for (const std::string& item : items) out.add_string(kItem, item);
}

/// In the order of `StateUpdate::Kind`.
constexpr std::string_view kUpdates[] = {"appended", "overwritten", "replaced", "kept"};

template <class Info>
auto flags_of(Info& state) {
  return std::array{std::pair("grows", &state.update.grows), std::pair("float16", &state.update.is_halved),
                    std::pair("in place", &state.is_in_place), std::pair("length", &state.has_length)};
}

void write_state(pbf_writer out, const StateInfo& state) {
  out.add_string(kName, std::string(kUpdates[static_cast<int>(state.update.kind)]));
  out.add_sint64(kNumber, state.update.axis);
  for (const auto& [word, is_set] : flags_of(state)) {
    if (*is_set) out.add_string(kItem, word);
  }
  write_tensor({out, kOtherItem}, state.tensor);
  out.add_string(kOtherItem, state.initial);
}

/// Every nested message of the signature has this shape.
struct Entry {
  std::string name;
  int64_t number = 0;
  std::vector<std::string> items;
  std::vector<std::string> other_items;
};

Entry read_entry(std::string_view bytes) {
  using Wire = protozero::pbf_wire_type;
  Entry entry;
  for (pbf_reader in(bytes.data(), bytes.size()); in.next();) {
    switch (in.tag_and_type()) {
      case tag_and_type(kName, Wire::length_delimited): entry.name = in.get_string(); break;
      case tag_and_type(kNumber, Wire::varint): entry.number = in.get_sint64(); break;
      case tag_and_type(kItem, Wire::length_delimited): entry.items.push_back(in.get_string()); break;
      case tag_and_type(kOtherItem, Wire::length_delimited): entry.other_items.push_back(in.get_string()); break;
      default: in.skip();
    }
  }
  return entry;
}

std::vector<Dimension> read_shape(const std::vector<std::string>& items) {
  check_rank(items.size());
  std::vector<Dimension> shape;
  for (const std::string& item : items) {
    const Entry dimension = read_entry(item);
    if (dimension.number > kMaxSize || (dimension.number < 0) == dimension.name.empty())
      fail("a dimension has the size {} and the name {}", dimension.number, quote(dimension.name));
    shape.push_back({dimension.number, dimension.name});
  }
  return shape;
}

TensorInfo read_tensor(std::string_view bytes) {
  const Entry entry = read_entry(bytes);
  if (entry.number < static_cast<int>(DType::Bool) || entry.number > static_cast<int>(kLastDType))
    fail("{} has the unknown dtype {}", quote(entry.name), entry.number);
  return {entry.name, static_cast<DType>(entry.number), read_shape(entry.items), read_shape(entry.other_items)};
}

StateInfo read_state(std::string_view bytes) {
  const Entry entry = read_entry(bytes);
  const auto* kind = std::ranges::find(kUpdates, entry.name);
  if (kind == std::end(kUpdates) || entry.other_items.size() != 2) fail("a tensor of its state is of an unknown kind");
  StateInfo state{read_tensor(entry.other_items[0]), {static_cast<StateUpdate::Kind>(kind - kUpdates)}};
  for (const auto& [word, is_set] : flags_of(state)) *is_set = std::ranges::count(entry.items, word) > 0;
  const bool needs_axis = state.update.kind < StateUpdate::Kind::Replaced || state.update.grows || state.has_length;
  if (entry.number < (needs_axis ? 0 : -1) || entry.number >= std::ssize(state.tensor.shape))
    fail("{} has no axis {}", quote(state.tensor.name), entry.number);
  state.update.axis = static_cast<int>(entry.number);
  state.initial = entry.other_items[1];
  return state;
}

DeviceKind read_device(const std::string& name) {
  for (const DeviceKind kind : {DeviceKind::Cuda, DeviceKind::OpenCl}) {
    if (name == str(kind)) return kind;
  }
  fail("it is for the unknown kind of GPU {}", quote(name));
}

void read_field(uint32_t field, const std::string& bytes, Signature& signature) {
  if (field == kTarget) signature.target = bytes;
  if (field == kInput) signature.inputs.push_back(read_tensor(bytes));
  if (field == kOutput) signature.outputs.push_back(read_tensor(bytes));
  if (field == kCpuFeature) signature.cpu_features.push_back(bytes);
  if (field == kDefaultedInput) signature.defaulted_inputs.push_back(bytes);
  if (field == kRemark) signature.remarks.push_back(bytes);
  if (field == kState) signature.states.push_back(read_state(bytes));
  if (field == kDevice) signature.device = read_device(bytes);
  if (field != kKernel && field != kMetadata && field != kExternal && field != kGpuKernel && field != kGpuCode) return;
  const Entry entry = read_entry(bytes);
  if (field == kKernel) signature.kernels.push_back({entry.name, entry.items, entry.number != 0});
  if (field == kGpuKernel) signature.gpu_kernels.push_back({entry.name, entry.number, join(entry.items)});
  if (field == kGpuCode) signature.gpu_code.push_back({entry.name, entry.number, entry.items});
  if (field == kMetadata) signature.metadata[entry.name] = join(entry.items);
  if (field != kExternal) return;
  if (entry.number < 0 || entry.number > static_cast<int>(External::Kind::Native))
    fail("the function {} is of the unknown kind {}", quote(entry.name), entry.number);
  signature.externals.push_back({static_cast<External::Kind>(entry.number), entry.name, join(entry.items)});
}

}  // namespace

std::string str(const std::vector<Dimension>& shape) {
  return "(" + join(shape, [](const Dimension& d) { return d.size >= 0 ? std::to_string(d.size) : d.name; }) + ")";
}

std::string target_of(const Signature& signature) {
  return signature.device == DeviceKind::Cpu ? signature.target
                                             : signature.target + "+" + std::string(str(signature.device));
}

std::string missing_from_cpu(const Signature& signature) {
  if (!host_can_run(signature.target)) return signature.target.empty() ? "no target" : signature.target;
  std::vector<std::string> missing = signature.cpu_features;
  std::erase_if(missing, host_has_feature);
  return join(missing);
}

void require_runnable(const Signature& signature) {
  const std::string missing = missing_from_cpu(signature);
  if (!missing.empty()) fail("the model was compiled for {}, which this CPU cannot run", missing);
}

std::string encode_signature(const Signature& signature) {
  std::string bytes;
  pbf_writer out(bytes);
  out.add_string(kTarget, signature.target);
  for (const TensorInfo& tensor : signature.inputs) write_tensor({out, kInput}, tensor);
  for (const TensorInfo& tensor : signature.outputs) write_tensor({out, kOutput}, tensor);
  for (const KernelInfo& kernel : signature.kernels)
    write_list({out, kKernel}, kernel.name, kernel.nodes, kernel.is_on_gpu);
  for (const auto& [key, value] : signature.metadata) write_list({out, kMetadata}, key, {value});
  for (const std::string& name : signature.defaulted_inputs) out.add_string(kDefaultedInput, name);
  for (const External& external : signature.externals) {
    pbf_writer item(out, kExternal);
    item.add_string(kName, external.name);
    item.add_sint64(kNumber, static_cast<int64_t>(external.kind));
    item.add_string(kItem, external.library);
  }
  for (const std::string& name : signature.cpu_features) out.add_string(kCpuFeature, name);
  if (signature.device != DeviceKind::Cpu) out.add_string(kDevice, std::string(str(signature.device)));
  for (const GpuKernel& kernel : signature.gpu_kernels)
    write_list({out, kGpuKernel}, kernel.name, {kernel.parameters}, kernel.threads);
  for (const GpuCode& code : signature.gpu_code)
    write_list({out, kGpuCode}, code.form, code.modules, code.architecture);
  for (const std::string& remark : signature.remarks) out.add_string(kRemark, remark);
  for (const StateInfo& state : signature.states) write_state({out, kState}, state);
  return bytes;
}

Signature decode_signature(std::string_view bytes) {
  Signature signature;
  try {
    for (pbf_reader in(bytes.data(), bytes.size()); in.next();) {
      const uint32_t field = in.tag();
      if (in.wire_type() == protozero::pbf_wire_type::length_delimited) {
        read_field(field, in.get_string(), signature);
      } else {
        in.skip();
      }
    }
  } catch (const protozero::exception&) {
    fail("its signature is not a valid protocol buffer");
  }
  for (size_t i = 0; i < signature.inputs.size(); ++i) {
    if (!signature.inputs[i].sparse_shape.empty() && i + 2 >= signature.inputs.size())
      fail("the sparse input {} lacks its indices", quote(signature.inputs[i].name));
  }
  return signature;
}

}  // namespace treadle
