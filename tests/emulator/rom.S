// In place of a BIOS: goes from reset to 64-bit mode, and jumps to the program at PROGRAM.
#define AT(label) (0xf0000 + label - rom)

.code16
rom:
  lgdtl %cs:descriptors - rom
  // Page tables at 0x1000 map the first 64 MiB to themselves.
  movl $0x2003, 0x1000
  movl $0x3003, 0x2000
  mov $0x3000, %di
  mov $0x83, %eax
1:mov %eax, (%di)
  add $8, %di
  add $0x200000, %eax
  cmp $0x3100, %di
  jne 1b
  mov $0x1000, %eax
  mov %eax, %cr3
  mov $0x40620, %eax  // OSXSAVE, OSXMMEXCPT, OSFXSR, PAE
  mov %eax, %cr4
  mov $0xc0000080, %ecx  // EFER
  rdmsr
  or $0x100, %eax
  wrmsr
  mov $0x80000033, %eax  // paging, protection and a floating-point unit
  mov %eax, %cr0
  ljmpl $8, $AT(long_mode)

.code64
long_mode:
  mov $0xd, %eax  // XCR0 gets all the vector and tile registers that the processor has
  xor %ecx, %ecx
  cpuid
  and $0x600e7, %eax
  xor %ecx, %ecx
  xor %edx, %edx
  xsetbv
  movw $0x0b0f, 0  // ud2, where calls to the symbols left unresolved land
  mov $0x4000000, %esp
  mov $PROGRAM, %eax
  call *%rax
  ud2  // with no handlers, any exception stops the machine

.balign 8
table:
  .quad 0, 0x00209b0000000000
descriptors:
  .word 15
  .long AT(table)

.code16
.org 0xfff0
  ljmp $0xf000, $0
.org 0x10000
