#pragma once

// Opens an rdma_cm channel, and returns the program's descriptor.
int cm_open(void);
