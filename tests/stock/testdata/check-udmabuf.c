// A real dma-buf, which needs a kernel with /dev/udmabuf.

#include "buffers.h"

#include <linux/udmabuf.h>
#include <sys/ioctl.h>

static void udmabuf(void)
{
	struct device d = open_device();
	int file = memfd_create("pages", MFD_ALLOW_SEALING);
	MUST(ftruncate(file, FILE_BYTES) == 0 && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
	int buffer = ioctl(open("/dev/udmabuf", O_RDWR), UDMABUF_CREATE, &(struct udmabuf_create){.memfd = file, .size = FILE_BYTES});
	MUST(buffer >= 0 && !ibv_reg_dmabuf_mr(d.pd, PAGE, FILE_BYTES, 0, buffer, ALL_ACCESS) && errno == EINVAL);
	use_file(&d, file, buffer);
}

int main(int argc, char **argv)
{
	static const struct check checks[] = {{"udmabuf", udmabuf}};
	return run_checks(argv + (argc > 0), checks, COUNT(checks));
}
