target_sources(turnout PRIVATE moe_kernels.cpp runtime/absent.cpp)
