// Writes COUNT updates into RESULT, or merges them in with COMBINE.

#ifdef COMBINE
/// Elements narrower than a word are swapped with the word that holds them.
DEV void combine_atomically(T* target, Wide<T> update) {
  using Word = Either<sizeof(T) == 8, u64, u32>;
  Word* word = reinterpret_cast<Word*>(u64(target) / sizeof(Word) * sizeof(Word));
  const int place = target - reinterpret_cast<T*>(word);
  union {
    Word bits;
    T at[sizeof(Word) / sizeof(T)];
  } next;
  for (Word seen = *word, expected = ~seen; seen != expected;) {
    next.bits = expected = seen;
    next.at[place] = convert<T>(COMBINE(widen(next.at[place]), update));
    seen = atomicCAS(word, expected, next.bits);
  }
}
#endif

KERNEL(scatter, THREADS) {
  begin(p);
  const u32 i = thread_index() * WIDTH;
  if (i >= COUNT) return;
  Wide<T> update[WIDTH];
  READ(p, i, update);
  const int at = locate(p, i);
  if (at < 0) return;
#ifdef COMBINE
  combine_atomically(RESULT + at, update[0]);
#else
  store<WIDTH>(RESULT + at, update);
#endif
}
