// pyverbs gets its dma-bufs from a GPU. With this library preloaded, it gets them from /dev/udmabuf.

#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

struct dmabuf {
	int pages, fd;
};

struct dmabuf *dmabuf_alloc(uint64_t size, __attribute__((unused)) int gpu, __attribute__((unused)) int gtt)
{
	size = roundup(size, getpagesize());
	struct dmabuf *b = malloc(sizeof(*b));
	int pages = memfd_create("pages", MFD_ALLOW_SEALING);
	int device = open("/dev/udmabuf", O_RDWR);
	if (!b || ftruncate(pages, size) < 0 || fcntl(pages, F_ADD_SEALS, F_SEAL_SHRINK) < 0)
		abort();
	*b = (struct dmabuf){pages, ioctl(device, UDMABUF_CREATE, &(struct udmabuf_create){.memfd = pages, .size = size})};
	if (b->fd < 0)
		abort();
	close(device);
	return b;
}

void dmabuf_free(struct dmabuf *b)
{
	close(b->fd);
	close(b->pages);
	free(b);
}

int dmabuf_get_fd(struct dmabuf *b) { return b->fd; }

// pyverbs reads and writes the buffer through a mapping of this descriptor, at this offset.
int dmabuf_get_drm_fd(struct dmabuf *b) { return b->pages; }
uint64_t dmabuf_get_offset(__attribute__((unused)) struct dmabuf *b) { return 0; }
