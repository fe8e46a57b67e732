#include "runtime/image.h"

#include <algorithm>
#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "runtime/abi.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle {
namespace {

using protozero::pbf_reader;
using protozero::pbf_writer;

constexpr std::string_view kMagic = "\x89TDL\r\n\x1a\n";
constexpr uint32_t kFormatVersion = 1;
constexpr int64_t kWeightAlignment = 4096;

/// Followed by the signature, the code, zeros up to `weights_offset`, and the weights.
struct Header {
  char magic[8];
  uint32_t format_version;
  uint32_t abi_version;
  uint64_t front_checksum;  ///< Of everything after this field, up to the weights.
  uint64_t weights_checksum;
  uint64_t signature_size;
  uint64_t code_size;
  uint64_t weights_offset;
  uint64_t weights_size;
};

// The signature is a protocol buffer, so that it can gain fields. These are its field numbers.
enum SignatureField : uint8_t {
  kTarget = 1,
  kInput,
  kOutput,
  kKernel,
  kMetadata,
  kDefaultedInput,
  kExternal,
  kCpuFeature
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

void write_list(pbf_writer out, const std::string& name, const std::vector<std::string>& items) {
  out.add_string(kName, name);
  for (const std::string& item : items) out.add_string(kItem, item);
}

std::string encode(const Signature& signature) {
  std::string bytes;
  pbf_writer out(bytes);
  out.add_string(kTarget, signature.target);
  for (const TensorInfo& tensor : signature.inputs) write_tensor({out, kInput}, tensor);
  for (const TensorInfo& tensor : signature.outputs) write_tensor({out, kOutput}, tensor);
  for (const KernelInfo& kernel : signature.kernels) write_list({out, kKernel}, kernel.name, kernel.nodes);
  for (const auto& [key, value] : signature.metadata) write_list({out, kMetadata}, key, {value});
  for (const std::string& name : signature.defaulted_inputs) out.add_string(kDefaultedInput, name);
  for (const External& external : signature.externals) {
    pbf_writer item(out, kExternal);
    item.add_string(kName, external.name);
    item.add_sint64(kNumber, static_cast<int64_t>(external.kind));
    item.add_string(kItem, external.library);
  }
  for (const std::string& name : signature.cpu_features) out.add_string(kCpuFeature, name);
  return bytes;
}

/// Every nested message of the signature has this shape.
struct Entry {
  std::string name;
  int64_t number = 0;
  std::vector<std::string> items;
  std::vector<std::string> other_items;
};

Entry read_entry(pbf_reader in) {
  Entry entry;
  while (in.next()) {
    switch (in.tag()) {
      case kName: entry.name = in.get_string(); break;
      case kNumber: entry.number = in.get_sint64(); break;
      case kItem: entry.items.push_back(in.get_string()); break;
      case kOtherItem: entry.other_items.push_back(in.get_string()); break;
      default: in.skip();
    }
  }
  return entry;
}

std::vector<Dimension> read_shape(const std::vector<std::string>& items) {
  std::vector<Dimension> shape;
  for (const std::string& item : items) {
    const Entry dimension = read_entry(pbf_reader(item));
    shape.push_back({dimension.number, dimension.name});
  }
  return shape;
}

TensorInfo read_tensor(pbf_reader in) {
  const Entry entry = read_entry(in);
  return {entry.name, static_cast<DType>(entry.number), read_shape(entry.items), read_shape(entry.other_items)};
}

Signature decode(std::string_view bytes) {
  Signature signature;
  for (pbf_reader in(bytes.data(), bytes.size()); in.next();) {
    if (in.tag() == kTarget) {
      signature.target = in.get_string();
    } else if (in.tag() == kInput) {
      signature.inputs.push_back(read_tensor(in.get_message()));
    } else if (in.tag() == kOutput) {
      signature.outputs.push_back(read_tensor(in.get_message()));
    } else if (in.tag() == kKernel) {
      const Entry entry = read_entry(in.get_message());
      signature.kernels.push_back({entry.name, entry.items});
    } else if (in.tag() == kMetadata) {
      const Entry entry = read_entry(in.get_message());
      signature.metadata[entry.name] = join(entry.items);
    } else if (in.tag() == kExternal) {
      const Entry entry = read_entry(in.get_message());
      signature.externals.push_back({static_cast<External::Kind>(entry.number), entry.name, join(entry.items)});
    } else if (in.tag() == kCpuFeature) {
      signature.cpu_features.push_back(in.get_string());
    } else if (in.tag() == kDefaultedInput) {
      signature.defaulted_inputs.push_back(in.get_string());
    } else {
      in.skip();
    }
  }
  return signature;
}

Header header_of(const Bytes& bytes) {
  Header header{};
  std::memcpy(&header, bytes.data(), sizeof header);
  return header;
}

uint64_t front_checksum(const Bytes& bytes, const Header& header) {
  return checksum(bytes.view().substr(0, header.weights_offset).substr(offsetof(Header, weights_checksum)));
}

/// The checksum of the checksums of 8 MiB blocks. Going by blocks lets a mapped file be checked without making all of
/// it resident: most rows of an embedding table are never read.
uint64_t weights_checksum(const Bytes& weights) {
  constexpr int64_t kBlock = 8 << 20;
  std::string sums;
  for (int64_t offset = 0; offset < weights.size(); offset += kBlock) {
    const Bytes block = weights.share(weights.view().substr(offset, kBlock));
    const uint64_t sum = checksum(block.view());
    sums.append(reinterpret_cast<const char*>(&sum), sizeof sum);
    release_file_pages(block);
  }
  return checksum(sums);
}

Image parts_of(const Bytes& bytes, const Header& header) {
  const std::string_view all = bytes.view();
  return {bytes, decode(all.substr(sizeof header, header.signature_size)),
          bytes.share(all.substr(sizeof header + header.signature_size, header.code_size)),
          bytes.share(all.substr(header.weights_offset))};
}

}  // namespace

std::string str(const std::vector<Dimension>& shape) {
  return "(" + join(shape, [](const Dimension& d) { return d.size >= 0 ? std::to_string(d.size) : d.name; }) + ")";
}

Image create_image(const Signature& signature, std::string_view code, int64_t weight_bytes) {
  const std::string encoded = encode(signature);
  const int64_t offset =
      round_up(static_cast<int64_t>(sizeof(Header) + encoded.size() + code.size()), kWeightAlignment);
  Header header{{}, kFormatVersion, abi::kAbiVersion, 0, 0, encoded.size(), code.size(), 0, 0};
  header.weights_offset = offset;
  header.weights_size = weight_bytes;
  std::ranges::copy(kMagic, header.magic);
  const Bytes bytes = Bytes::allocate(offset + weight_bytes);
  std::memset(bytes.data(), 0, bytes.size());
  std::memcpy(bytes.data(), &header, sizeof header);
  std::ranges::copy(code, std::ranges::copy(encoded, bytes.data() + sizeof header).out);
  return parts_of(bytes, header);
}

void seal(const Image& image) {
  Header header = header_of(image.bytes);
  header.weights_checksum = weights_checksum(image.weights);
  std::memcpy(image.bytes.data(), &header, sizeof header);
  header.front_checksum = front_checksum(image.bytes, header);
  std::memcpy(image.bytes.data(), &header, sizeof header);
}

bool is_image(std::string_view bytes) { return bytes.starts_with(kMagic); }

Image open_image(const Bytes& bytes) {
  if (!is_image(bytes.view())) fail("not a compiled Treadle model (.tdl); an ONNX model has to be compiled first");
  const auto size = static_cast<uint64_t>(bytes.size());
  if (size < sizeof(Header)) fail("the file is truncated: it ends inside its header");
  const Header header = header_of(bytes);
  if (header.format_version > kFormatVersion || header.abi_version > abi::kAbiVersion) {
    fail("saved by a newer Treadle (format {}, runtime interface {}); this one reads up to {} and {}",
         header.format_version, header.abi_version, kFormatVersion, abi::kAbiVersion);
  }
  if (header.weights_offset > size || header.weights_size > size - header.weights_offset) {
    fail("the file is truncated: it has {} bytes of {}", size, header.weights_offset + header.weights_size);
  }
  if (header.format_version == 0 || header.weights_offset < sizeof header ||
      header.weights_offset + header.weights_size != size || front_checksum(bytes, header) != header.front_checksum) {
    fail("the file is damaged: its code does not match its checksum");
  }
  Image image = parts_of(bytes, header);
  if (weights_checksum(image.weights) != header.weights_checksum) {
    fail("the file is damaged: its weights do not match their checksum");
  }
  return image;
}

}  // namespace treadle
