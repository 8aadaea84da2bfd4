// Assertions for the C programs of these tests.
#pragma once

#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition) expect(condition, __LINE__)
#define WORKS(call) EXPECT((call) == KILN_OK)
#define REFUSED(call, words) EXPECT((call) == KILN_INVALID && strstr(kiln_last_error(), words) != NULL)

static void expect(int holds, int line) {
  if (holds) return;
  fprintf(stderr, "line %d does not hold; the last error is: %s\n", line, kiln_last_error());
  exit(1);
}
