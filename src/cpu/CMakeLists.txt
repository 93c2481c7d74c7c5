target_sources(turnout PRIVATE kernels.cpp route.cpp)
