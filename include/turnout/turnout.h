#pragma once

#include "turnout/error.h"
#include "turnout/experts.h"
#include "turnout/moe.h"
#include "turnout/route.h"
#include "turnout/tensor.h"
#include "turnout/weight.h"
