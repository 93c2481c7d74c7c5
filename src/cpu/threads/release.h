#pragma once

namespace turnout::cpu {

/// Ends the calling thread's OpenMP team, until it next needs one. libgomp counts the threads of every team,
/// idle or not, and all but stops spinning once they outnumber the cores.
void release_team();

}  // namespace turnout::cpu
