// Counts words in a map and sorts them: the standard library's containers and strings as locals.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

static std::string word(unsigned &seed) {
    std::string text;
    for (int length = 0; length < 3; length++) {
        seed = seed * 1103515245 + 12345;
        text += static_cast<char>('a' + (seed >> 16) % 16);
    }
    return text;
}

int main(int argc, char **argv) {
    long count = argc > 1 ? std::atol(argv[1]) : 1;
    unsigned seed = 1;
    std::map<std::string, int> seen;
    for (long index = 0; index < count; index++)
        seen[word(seed)]++;
    std::vector<std::pair<int, std::string>> ranked;
    for (const auto &[text, times] : seen)
        ranked.emplace_back(times, text);
    std::sort(ranked.begin(), ranked.end());
    std::printf("%s %d\n", ranked.back().second.c_str(), ranked.back().first);
}
