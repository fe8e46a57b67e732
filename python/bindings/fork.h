#pragma once

namespace treadle::python {

/// `fork`, for a child that calls Python. Throws what the handler of a pending signal raises, and then starts no child.
int fork_python();

}  // namespace treadle::python
