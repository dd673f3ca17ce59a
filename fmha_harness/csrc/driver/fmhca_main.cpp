#include "driver/run.h"

int main(int argc, char** argv) { return fmha::driver::run(fmha::driver::kFmhca, argc, argv); }
