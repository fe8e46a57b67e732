#include "driver/compile.h"

namespace treadle {

const char* version() { return TREADLE_VERSION; }

}  // namespace treadle
