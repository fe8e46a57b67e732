#include "onnx/external_files.h"

#include <algorithm>
#include <filesystem>

#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

namespace fs = std::filesystem;

bool is_inside(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

/// In Hugging Face's cache, the model and its data are both links into one store: a folder named "blobs", which may
/// have a level of folders of its own.
bool share_a_store(const fs::path& model, const fs::path& data) {
  const fs::path folder = model.parent_path();
  if (folder == data.parent_path()) return true;
  return folder.parent_path().filename() == "blobs" && folder.parent_path() == data.parent_path().parent_path();
}

}  // namespace

std::string find_external_file(const std::string& model_path, const std::string& location) {
  const fs::path relative = fs::path(location).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == ".." ||
      location.find('\0') != std::string::npos)
    fail("its data is in {}, which is outside the model's folder", quote(location));
  const fs::path folder = fs::path(model_path).parent_path();
  const fs::path file = real_path(folder / relative);
  if (!is_inside(file, real_path(folder / ".")) && !share_a_store(real_path(model_path), file))
    fail("its data is in {}, a link to {}, which is outside the model's folder", quote(location), file.string());
  if (std::error_code ignored; !fs::is_regular_file(file, ignored))
    fail("its data is in {}, which is not a plain file", quote(location));
  return file;
}

}  // namespace treadle::onnx
