// Runs the C example once for each line of tab-separated arguments, since an emulator is slow to start.

#include <stdio.h>
#include <string.h>

int run_model(int argc, char** argv);

int main(void) {
  enum { kMostWords = 1024 };
  static char line[1 << 16];
  while (fgets(line, sizeof line, stdin)) {
    line[strcspn(line, "\n")] = '\0';
    char* words[kMostWords] = {"run_model"};
    int count = 1;
    for (char* rest = line; rest && count < kMostWords;) words[count++] = strsep(&rest, "\t");
    run_model(count, words);
    puts("done");
    fflush(stdout);
  }
  return 0;
}
