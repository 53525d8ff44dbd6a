/* A flat image that starts with its entry point. */
ENTRY(start)
SECTIONS {
  .text : { *(.entry) *(.text*) }
  .data ALIGN(4096) : { *(.rodata*) *(.data*) *(.got*) }
  .bss : { *(.bss*) }
  /DISCARD/ : { *(.note*) *(.eh_frame*) *(.gcc_except_table*) *(.init_array*) }
}
