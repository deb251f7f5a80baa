//go:build !purego

#include "textflag.h"

// FOLD moves acc forward by the distance in k and adds next. It uses Z31.
#define FOLD(k, next, acc) \
	VPCLMULQDQ $0x00, k, acc, Z31 \
	VPCLMULQDQ $0x11, k, acc, acc \
	VPTERNLOGQ $0x96, next, Z31, acc

// func fold(c uint32, dst, src *byte, n int) uint32
//
// Only registers above 15 are used, so no VZEROUPPER is needed.
TEXT ·fold(SB), NOSPLIT, $0-36
	MOVQ dst+8(FP), DI
	MOVQ src+16(FP), SI
	MOVQ n+24(FP), DX
	MOVQ DI, R8
	LEAQ ·foldConstants(SB), R9

	// Leading zeros do not change a CRC that starts at zero. So the odd bytes
	// go at the end of the first block, with c added to their first word.
	MOVQ  DX, CX
	NEGQ  CX
	ANDQ  $63, CX
	SUBQ  CX, SI
	SUBQ  CX, DI
	LEAQ  -64(DX)(CX*1), DX
	SHRL  $2, CX
	MOVL  $1, AX
	SHLXL CX, AX, AX
	KMOVW AX, K2
	NEGL  AX
	KMOVW AX, K1
	MOVL  c+0(FP), AX
	VMOVDQU32.Z    (SI), K1, Z16
	VPBROADCASTD.Z AX, K2, Z17
	TESTQ R8, R8
	JZ    started
	VMOVDQU32 Z16, K1, (DI)

started:
	VPXORQ Z17, Z16, Z16
	ADDQ   $64, SI
	ADDQ   $64, DI
	VBROADCASTI32X4 64(R9), Z28
	CMPQ   DX, $448
	JB     single

	// Four chains hide the latency of the multiplier.
	VBROADCASTI32X4 80(R9), Z29
	VMOVDQU64 (SI), Z17
	VMOVDQU64 64(SI), Z18
	VMOVDQU64 128(SI), Z19
	TESTQ R8, R8
	JZ    primed
	VMOVDQU64 Z17, (DI)
	VMOVDQU64 Z18, 64(DI)
	VMOVDQU64 Z19, 128(DI)

primed:
	ADDQ $192, SI
	ADDQ $192, DI
	SUBQ $192, DX

four:
	VMOVDQU64 (SI), Z20
	VMOVDQU64 64(SI), Z21
	VMOVDQU64 128(SI), Z22
	VMOVDQU64 192(SI), Z23
	TESTQ R8, R8
	JZ    foldFour
	VMOVDQU64 Z20, (DI)
	VMOVDQU64 Z21, 64(DI)
	VMOVDQU64 Z22, 128(DI)
	VMOVDQU64 Z23, 192(DI)

foldFour:
	FOLD(Z29, Z20, Z16)
	FOLD(Z29, Z21, Z17)
	FOLD(Z29, Z22, Z18)
	FOLD(Z29, Z23, Z19)
	ADDQ $256, SI
	ADDQ $256, DI
	SUBQ $256, DX
	CMPQ DX, $256
	JAE  four
	FOLD(Z28, Z17, Z16)
	FOLD(Z28, Z18, Z16)
	FOLD(Z28, Z19, Z16)

single:
	TESTQ DX, DX
	JZ    reduce
	VMOVDQU64 (SI), Z20
	TESTQ R8, R8
	JZ    foldOne
	VMOVDQU64 Z20, (DI)

foldOne:
	FOLD(Z28, Z20, Z16)
	ADDQ $64, SI
	ADDQ $64, DI
	SUBQ $64, DX
	JMP  single

reduce:
	// 512 bits to 128.
	VEXTRACTI32X4 $3, Z16, X17
	VMOVDQU64     (R9), Z28
	FOLD(Z28, Z17, Z16)
	VEXTRACTI64X4 $1, Z16, Y17
	VPXORQ        Y17, Y16, Y16
	VEXTRACTI32X4 $1, Y16, X17
	VPXORQ        X17, X16, X16

	// To 96, then to 64.
	VPCLMULQDQ $0x00, 96(R9), X16, X17
	VPSHUFD    $0xee, X16, X16
	VMOVQ      X16, X16
	VPXORQ     X17, X16, X16
	MOVL       $1, AX
	KMOVW      AX, K1
	VMOVDQA32.Z X16, K1, X17
	VPSHUFD    $0xf9, X16, X16
	VPCLMULQDQ $0x10, 96(R9), X17, X17
	VPXORQ     X17, X16, X16

	// To 32.
	VMOVDQA32.Z X16, K1, X17
	VPCLMULQDQ  $0x00, 112(R9), X17, X17
	VMOVDQA32.Z X17, K1, X17
	VPCLMULQDQ  $0x10, 112(R9), X17, X17
	VPXORQ      X17, X16, X16
	VMOVQ       X16, AX
	SHRQ        $32, AX
	MOVL        AX, ret+32(FP)
	RET
