#pragma once

#include <stdbool.h>
#include <sys/uio.h>

#include "daemon/protocol.h"

// Returns NULL if it cannot.
struct command_page *page_map(int fd);
// Each of these takes NULL for a connection that has no page.
void page_unmap(struct command_page *page);
// Sends the daemon back to the socket.
void page_close(struct command_page *page);
// Reports false if the command has to go by the socket.
bool page_post(struct command_page *page, const void *command, size_t len);
// Returns the length of the reply that it has put into the two parts, or 0 if that comes by the socket.
size_t page_take_reply(struct command_page *page, const struct iovec parts[2]);
