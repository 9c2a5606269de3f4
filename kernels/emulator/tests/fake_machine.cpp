// Just enough of libcuda and libnvrtc to be found wanting. Each test spoils one of these facts.
#include <cstring>

#ifndef INIT_RESULT
#define INIT_RESULT 0
#endif
#ifndef DRIVER
#define DRIVER 13000
#endif
#ifndef CARD
#define CARD 90
#endif
#ifndef NVRTC
#define NVRTC 13
#endif

#define ENTRY extern "C" __attribute__((visibility("default"))) int

constexpr int SUCCESS = 0, COMPUTE_CAPABILITY_MAJOR = 75;

ENTRY cuInit(unsigned) { return INIT_RESULT; }
ENTRY cuDriverGetVersion(int* version) { return *version = DRIVER, SUCCESS; }
ENTRY cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
ENTRY cuDeviceGet(int* card, int ordinal) { return *card = ordinal, SUCCESS; }
ENTRY cuDeviceGetName(char* name, int, int) { return std::strcpy(name, "a fake card"), SUCCESS; }
ENTRY cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == COMPUTE_CAPABILITY_MAJOR ? CARD / 10 : CARD % 10, SUCCESS;
}
ENTRY nvrtcVersion(int* major, int* minor) { return *major = NVRTC, *minor = 0, SUCCESS; }
