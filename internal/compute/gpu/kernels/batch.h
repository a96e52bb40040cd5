// The tables that describe a batch's tokens and their sequences.
#pragma once
#include "common.h"

struct Token {
  int position, pagesAt, isLong;
  int span;      // its sequence's place in the batch
  int place[3];  // its time, row and column under M-RoPE
  int sightEnd;  // the position after its own, or after its image if the tokens of that see each other
};

struct Span {
  // A step reads the recurrent state from `before`, unless its position is 0, and writes it to `after`, if there is one.
  Pointer<float> before, after;
  Pointer<float> record;  // takes the inputs that the state is made from, or is none
  int first;              // of the batch's tokens
  int position, tokens, unused;
};
