#include "cpu/threads/release.h"

#include <omp.h>

namespace turnout::cpu {

void release_team() { omp_pause_resource_all(omp_pause_soft); }

}  // namespace turnout::cpu
