//go:build !purego

#include "textflag.h"

// FOLD moves acc forward by the distance in k and adds next. It uses Y15.
#define FOLD(k, next, acc) \
	VPCLMULQDQ $0x00, k, acc, Y15 \
	VPCLMULQDQ $0x11, k, acc, acc \
	VPXOR      next, Y15, Y15     \
	VPXOR      Y15, acc, acc

// TAKE loads the next 128 bytes, and stores them unless DI is 0. It then goes on at done.
#define TAKE(a, b, c, d, done) \
	VMOVDQU (SI)(CX*1), a   \
	VMOVDQU 32(SI)(CX*1), b \
	VMOVDQU 64(SI)(CX*1), c \
	VMOVDQU 96(SI)(CX*1), d \
	TESTQ   DI, DI          \
	JZ      done            \
	VMOVDQU a, (DI)(CX*1)   \
	VMOVDQU b, 32(DI)(CX*1) \
	VMOVDQU c, 64(DI)(CX*1) \
	VMOVDQU d, 96(DI)(CX*1)

// func fold256(c uint32, dst, src *byte, n int) uint32
TEXT ·fold256(SB), NOSPLIT, $0-36
	MOVQ dst+8(FP), DI
	MOVQ src+16(FP), SI
	MOVQ n+24(FP), DX
	LEAQ ·foldConstants(SB), R9
	XORQ CX, CX
	TAKE(Y0, Y1, Y2, Y3, started)

started:
	MOVL           c+0(FP), AX
	VMOVD          AX, X4
	VPXOR          Y4, Y0, Y0
	VBROADCASTI128 128(R9), Y8

next:
	// Four chains hide the latency of the multiplier.
	ADDQ $128, CX
	CMPQ CX, DX
	JAE  reduce
	TAKE(Y4, Y5, Y6, Y7, taken)

taken:
	FOLD(Y8, Y4, Y0)
	FOLD(Y8, Y5, Y1)
	FOLD(Y8, Y6, Y2)
	FOLD(Y8, Y7, Y3)
	JMP next

reduce:
	// 1,024 bits to 128.
	VBROADCASTI128 64(R9), Y8
	FOLD(Y8, Y2, Y0)
	FOLD(Y8, Y3, Y1)
	VBROADCASTI128 16(R9), Y8
	FOLD(Y8, Y1, Y0)
	VEXTRACTI128   $1, Y0, X1
	VMOVDQU        32(R9), X8
	FOLD(Y8, Y1, Y0)

	// To 96, then to 64. Blending with X2 keeps the lowest word.
	VPXOR      X2, X2, X2
	VPCLMULQDQ $0x00, 96(R9), X0, X1
	VPSRLDQ    $8, X0, X0
	VPXOR      X1, X0, X0
	VPBLENDD   $1, X0, X2, X1
	VPSRLDQ    $4, X0, X0
	VPCLMULQDQ $0x10, 96(R9), X1, X1
	VPXOR      X1, X0, X0

	// To 32.
	VPBLENDD   $1, X0, X2, X1
	VPCLMULQDQ $0x00, 112(R9), X1, X1
	VPBLENDD   $1, X1, X2, X1
	VPCLMULQDQ $0x10, 112(R9), X1, X1
	VPXOR      X1, X0, X0
	VPEXTRD    $1, X0, AX
	MOVL       AX, ret+32(FP)
	VZEROUPPER
	RET

// func hasVPCLMULQDQ() bool
TEXT ·hasVPCLMULQDQ(SB), NOSPLIT, $0-1
	MOVL  $7, AX
	XORL  CX, CX
	CPUID
	BTL   $10, CX
	SETCS ret+0(FP)
	RET
