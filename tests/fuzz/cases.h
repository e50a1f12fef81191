/* Each makes calls of one family, valid or not, from the current choices. */
#ifndef SG_FUZZ_CASES_H
#define SG_FUZZ_CASES_H

void fuzz_loss(void);
void fuzz_stats(void);
void fuzz_soft(void);
void fuzz_product(void);
void fuzz_norm(void);
void fuzz_rotary(void);
void fuzz_attention(void);
void fuzz_lstm(void);
void fuzz_scan(void);
void fuzz_sizes(void);

#endif
