#include "cli/cli.h"

int main(int argc, char** argv) { return treadle::cli::main(argc, argv); }
