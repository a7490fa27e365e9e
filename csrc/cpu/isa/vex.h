// Assembler macros that write out the bytes of AVX-VNNI and AMX instructions, which binutils before
// 2.36 does not know. All are in VEX's three-byte form, and its opcode map 0F38.
//
//   fastgemm_vex      prefix, wide, opcode, reg, vvvv, rm      operands by number
//   fastgemm_vex_ymm  opcode, reg, vvvv, rm                    ymm registers by name
//   fastgemm_vex_mem  prefix, opcode, reg, base, index         memory at base + index, by name
//
// The prefixes 0 to 3 are none, 66, F3 and F2. An index of %rsp is none.
#pragma once

asm(R"(
.macro fastgemm_number symbol, register
  .set \symbol, -1
  .set .Lfastgemm_count, 0
  .irp name, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    .ifc \register, %\name
      .set \symbol, .Lfastgemm_count
    .endif
    .set .Lfastgemm_count, .Lfastgemm_count + 1
  .endr
  .irp number, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    .ifc \register, %ymm\number
      .set \symbol, \number
    .endif
  .endr
  .if \symbol < 0
    .error "no such register"
  .endif
.endm

.macro fastgemm_vex prefix, wide, opcode, reg, vvvv, rm
  .byte 0xc4, 0xe2-(\reg/8)*128-(\rm/8)*32, (15-\vvvv)*8+\wide*4+\prefix, \opcode
  .byte 0xc0+(\reg&7)*8+(\rm&7)
.endm

.macro fastgemm_vex_ymm opcode, reg, vvvv, rm
  fastgemm_number .Lfastgemm_reg, \reg
  fastgemm_number .Lfastgemm_vvvv, \vvvv
  fastgemm_number .Lfastgemm_rm, \rm
  fastgemm_vex 1, 1, \opcode, .Lfastgemm_reg, .Lfastgemm_vvvv, .Lfastgemm_rm
.endm

.macro fastgemm_vex_mem prefix, opcode, reg, base, index
  fastgemm_number .Lfastgemm_base, \base
  fastgemm_number .Lfastgemm_index, \index
  .byte 0xc4, 0xe2-(.Lfastgemm_index/8)*64-(.Lfastgemm_base/8)*32, 0x78+\prefix, \opcode
  .byte 0x44+\reg*8, (.Lfastgemm_index&7)*8+(.Lfastgemm_base&7), 0
.endm
)");
