#pragma once

#include "turnout/attention.h"
#include "turnout/cache.h"
#include "turnout/error.h"
#include "turnout/experts.h"
#include "turnout/indexer.h"
#include "turnout/linear.h"
#include "turnout/moe.h"
#include "turnout/norm.h"
#include "turnout/plan.h"
#include "turnout/route.h"
#include "turnout/tensor.h"
#include "turnout/weight.h"
