"""What all kinds of stage share: their interface, and the code that loads, runs and saves one."""
