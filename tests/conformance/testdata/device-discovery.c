// What /sys and /dev say of the device, by each of libc's ways to look.

#include "process.h"

#include <dirent.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <rdma/rdma_netlink.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#define CLASS "/sys/class/infiniband"

static struct device d;
static const char *name;

// The result lasts for the next few calls.
__attribute__((format(printf, 1, 2))) static char *text(const char *format, ...)
{
	static char texts[8][PATH_MAX];
	static unsigned next;
	va_list args;
	va_start(args, format);
	char *result = texts[next++ % COUNT(texts)];
	vsnprintf(result, PATH_MAX, format, args);
	va_end(args);
	return result;
}

static void begin(void)
{
	d = open_device();
	name = ibv_get_device_name(d.context->device);
}

static char *line_of(int fd)
{
	char line[128] = "";
	MUST(pread(fd, line, sizeof(line) - 1, 0) > 0);
	return text("%.*s", (int)strcspn(line, "\n"), line);
}

static char *line_at(int dir, const char *path)
{
	int fd = openat(dir, path, O_RDONLY);
	if (fd < 0)
		fail(__FILE__, __LINE__, path);
	char *line = line_of(fd);
	close(fd);
	return line;
}

static char *attribute(const char *path)
{
	return line_at(AT_FDCWD, text(CLASS "/%s/%s", name, path));
}

static unsigned long number(const char *path)
{
	return strtoul(attribute(path), NULL, 0);
}

#define SAME(got, want) (strcmp(got, want) == 0 ? (void)0 : fail(__FILE__, __LINE__, text("%s is %s", #got, got)))

static char *groups(const void *bytes, size_t len)
{
	char *result = text("%s", "");
	for (const uint8_t *b = bytes; len > 0; b += 2, len -= 2)
		sprintf(result + strlen(result), "%02x%02x%s", b[0], b[1], len > 2 ? ":" : "");
	return result;
}

CASE(attributes_agree_with_the_verbs)
{
	struct ibv_device_attr device;
	struct ibv_port_attr port;
	begin();
	MUST(ibv_query_device(d.context, &device) == 0 && ibv_query_port(d.context, 1, &port) == 0);
	MUST(ibv_get_device_guid(d.context->device) == device.node_guid && ibv_get_device_index(d.context->device) >= 0);
	SAME(attribute("node_guid"), groups(&device.node_guid, 8));
	SAME(attribute("sys_image_guid"), groups(&device.sys_image_guid, 8));
	SAME(attribute("node_type"), "1: CA");
	SAME(attribute("parent"), "eth0");
	SAME(attribute("uevent"), text("NAME=%s", name));
	SAME(attribute("ports/1/state"), "4: ACTIVE");
	SAME(attribute("ports/1/link_layer"), "Ethernet");
	EQUAL(number("ports/1/phys_state"), port.phys_state);
	EQUAL(number("ports/1/cap_mask"), port.port_cap_flags);
	EQUAL(number("ports/1/lid"), port.lid);
	EQUAL(number("ports/1/lid_mask_count"), port.lmc);
	EQUAL(number("ports/1/sm_lid"), port.sm_lid);
	EQUAL(number("ports/1/sm_sl"), port.sm_sl);
	EQUAL(number("ports/1/pkeys/0"), 0xffff);
	MUST(number("ports/1/rate") > 0);
	EQUAL(ERRNO_OF(open(text(CLASS "/%s/node_guid", name), O_WRONLY)), EACCES);
}

CASE(gid_table_agrees_with_the_verbs)
{
	struct ibv_gid_entry entries[16], entry;
	struct ibv_port_attr port;
	begin();
	ssize_t count = ibv_query_gid_table(d.context, entries, COUNT(entries), 0);
	MUST(count >= 3 && ibv_query_port(d.context, 1, &port) == 0);
	for (const struct ibv_gid_entry *e = entries; e < entries + count; e++) {
		MUST(ibv_query_gid_ex(d.context, 1, e->gid_index, &entry, 0) == 0 && memcmp(&entry, e, sizeof(entry)) == 0);
		MUST(e->gid_type == IBV_GID_TYPE_ROCE_V2 && e->ndev_ifindex == if_nametoindex("eth0"));
		SAME(attribute(text("ports/1/gids/%u", e->gid_index)), groups(&e->gid, 16));
		SAME(attribute(text("ports/1/gid_attrs/types/%u", e->gid_index)), "RoCE v2");
		SAME(attribute(text("ports/1/gid_attrs/ndevs/%u", e->gid_index)), "eth0");
	}
	EQUAL(ibv_query_gid_table(d.context, entries, count - 1, 0), -EINVAL);
	int unused = port.gid_tbl_len - 1;
	EQUAL(ibv_query_gid_ex(d.context, 1, unused, &entry, 0), ENODATA);
	EQUAL(ibv_query_gid_ex(d.context, 1, unused + 1, &entry, 0), EINVAL);
	EQUAL(ibv_query_gid_ex(d.context, 2, 0, &entry, 0), EINVAL);
	SAME(attribute(text("ports/1/gids/%d", unused)), groups((char[16]){0}, 16));
	char bytes[16];
	EQUAL(ERRNO_OF(read(open(text(CLASS "/%s/ports/1/gid_attrs/types/%d", name, unused), O_RDONLY), bytes, sizeof(bytes))), EINVAL);
	EQUAL(ERRNO_OF(read(open(text(CLASS "/%s/ports/1/gid_attrs/ndevs/%d", name, unused), O_RDONLY), bytes, sizeof(bytes))), EINVAL);
}

CASE(counters_move_also_in_an_open_file)
{
	begin();
	int fd = open(text(CLASS "/%s/ports/1/hw_counters/sent_pkts", name), O_RDONLY);
	for (int i = 0; i < 2; i++) {
		unsigned long before = strtoul(line_of(fd), NULL, 10);
		copy_on_new_qps(&d);
		usleep(1000 * (20 + number("ports/1/hw_counters/lifespan")) * on_kernel_rxe);
		MUST((i == 0 ? strtoul(line_of(fd), NULL, 10) : number("ports/1/hw_counters/sent_pkts")) > before);
	}
	if (DIFFERS(ERRNO_OF(access(text(CLASS "/%s/ports/1/counters/port_xmit_data", name), R_OK)), 0, ENOENT, "rxe lacks a NIC's port counters"))
		EQUAL(number("ports/1/counters/port_xmit_data"), number("ports/1/hw_counters/sent_bytes") / 4);
}

CASE(any_spelling_leads_there)
{
	begin();
	char *guid = strdup(attribute("node_guid"));
	const char *const forms[] = {
		"//sys///class/./infiniband//%s/node_guid", "/sys/class/net/../infiniband/%s/ports/../node_guid",
		"sys/class/infiniband/%s/node_guid",	    "/sys/devices/virtual/infiniband/%s/node_guid",
		"/sys/class/infiniband/%1$s/subsystem/%1$s/node_guid", "/proc/self/root/sys/class/infiniband/%s/node_guid",
	};
	for (size_t i = 0; i < COUNT(forms); i++) {
		const char *path = text(forms[i], name);
		struct stat st;
		struct statx stx;
		char line[64];
		FILE *file = fopen(path, "r");
		MUST(file && fscanf(file, "%63s", line) == 1 && freopen(path, "r", file) && getc(file) == guid[0] && fclose(file) == 0);
		SAME(line, guid);
		MUST(access(path, R_OK) == 0 && euidaccess(path, R_OK) == 0 && faccessat(AT_FDCWD, path, R_OK, AT_EACCESS) == 0);
		MUST(stat(path, &st) == 0 && lstat(path, &st) == 0 && fstatat(AT_FDCWD, path, &st, 0) == 0 && S_ISREG(st.st_mode));
		MUST(statx(AT_FDCWD, path, 0, STATX_INO, &stx) == 0 && stx.stx_ino == st.st_ino);
		SAME(realpath(path, NULL), text("/sys/devices/virtual/infiniband/%s/node_guid", name));
	}
	SAME(line_at(open("/sys/class", O_RDONLY), text("infiniband/%s/node_guid", name)), guid);
	SAME(line_at(open(CLASS, O_PATH), "../net/eth0/ifindex"), text("%u", if_nametoindex("eth0")));
	char target[PATH_MAX] = "";
	MUST(readlink(text(CLASS "/%s", name), target, sizeof(target) - 1) > 0);
	SAME(target, text("../../devices/virtual/infiniband/%s", name));
	EQUAL(ERRNO_OF(access(CLASS "/no-such-device", F_OK)), ENOENT);
	EQUAL(ERRNO_OF(access(text(CLASS "/%s/node_guid/", name), F_OK)), ENOTDIR);
}

CASE(working_directory_inside)
{
	begin();
	MUST(chdir("/sys") == 0 && chdir(text("class/infiniband/%s/ports", name)) == 0);
	SAME(getcwd(NULL, 0), text("/sys/devices/virtual/infiniband/%s/ports", name));
	SAME(line_at(AT_FDCWD, "1/link_layer"), "Ethernet");
	MUST(chdir("../../..") == 0 && access("net/lo", F_OK) == 0);
	SAME(getcwd(NULL, 0), "/sys/devices/virtual");
	MUST(fchdir(open("/dev/infiniband", O_RDONLY)) == 0);
	SAME(getcwd(NULL, 0), "/dev/infiniband");
	EQUAL(ERRNO_OF(write(open("rdma_cm", O_RDWR), "", 1)), EINVAL);
}

// Returns the entry's type. It must be there once, by both ways to list.
static int listed(const char *dir, const char *wanted)
{
	struct dirent **list;
	int seen = 0, type = DT_UNKNOWN;
	DIR *stream = opendir(dir);
	MUST(stream);
	for (int pass = 0; pass < 2; pass++, rewinddir(stream))
		for (const struct dirent *entry; (entry = readdir(stream));)
			if (strcmp(entry->d_name, wanted) == 0 && ++seen)
				type = entry->d_type;
	MUST(closedir(stream) == 0);
	for (int i = scandir(dir, &list, NULL, alphasort); i > 0; i--)
		seen += strcmp(list[i - 1]->d_name, wanted) == 0;
	EQUAL(seen, 3);
	return type;
}

CASE(parents_list_it)
{
	begin();
	EQUAL(listed("/dev", "infiniband"), DT_DIR);
	EQUAL(listed("/sys/class", "infiniband"), DT_DIR);
	EQUAL(listed("/sys/class/", "infiniband_verbs"), DT_DIR);
	EQUAL(listed("/sys/class", "net"), DT_DIR);
	EQUAL(listed("/sys/class/misc", "rdma_cm"), DT_LNK);
	EQUAL(listed("/sys/devices/virtual", "infiniband"), DT_DIR);
	EQUAL(listed(CLASS, name), DT_LNK);
	EQUAL(listed("/dev/infiniband", d.context->device->dev_name), DT_CHR);
	EQUAL(listed(text(CLASS "/%s/ports/1/gids", name), "200"), DT_REG);
	glob_t found;
	MUST(glob("/sys/class/inf*band/*/ports/*/state", 0, NULL, &found) == 0 && found.gl_pathc == 1);
	SAME(found.gl_pathv[0], text(CLASS "/%s/ports/1/state", name));
}

CASE(node_is_the_character_device_that_sysfs_names)
{
	struct stat named, link, opened;
	begin();
	const char *node = text("/dev/infiniband/%s", d.context->device->dev_name);
	MUST(stat(node, &named) == 0 && lstat(node, &link) == 0 && fstatat(d.context->cmd_fd, "", &opened, AT_EMPTY_PATH) == 0);
	MUST(S_ISCHR(named.st_mode) && S_ISCHR(link.st_mode) && S_ISCHR(opened.st_mode) && named.st_rdev == opened.st_rdev);
	MUST(access(node, R_OK | W_OK) == 0);
	SAME(realpath(node, NULL), node);
	SAME(line_at(AT_FDCWD, text("%s/dev", d.context->device->dev_path)), text("%u:%u", major(named.st_rdev), minor(named.st_rdev)));
	SAME(line_at(AT_FDCWD, text("%s/ibdev", d.context->device->dev_path)), name);
}

CASE(interface_and_device_name_each_other)
{
	begin();
	const char *from_interface = text("/sys/class/net/eth0/device/infiniband/%s/node_guid", name);
	if (!DIFFERS(ERRNO_OF(access(from_interface, R_OK)), 0, ENOENT, "unlike a NIC's driver, rxe gives its device no parent"))
		return;
	SAME(line_at(AT_FDCWD, from_interface), attribute("node_guid"));
	EQUAL(number("device/net/eth0/ifindex"), if_nametoindex("eth0"));
	EQUAL(listed(text(CLASS "/%s/device/infiniband_verbs", name), d.context->device->dev_name), DT_LNK);
}

// UCX sends a request in two parts.
CASE(netlink_names_it)
{
	begin();
	struct {
		struct nlattr header;
		uint32_t value;
	} index = {{sizeof(index), RDMA_NLDEV_ATTR_DEV_INDEX}, ibv_get_device_index(d.context->device)};
	struct nlmsghdr header = {sizeof(header) + sizeof(index), RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_GET), NLM_F_REQUEST, 7, 0};
	struct iovec parts[] = {{&header, sizeof(header)}, {&index, sizeof(index)}};
	int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
	struct nlmsghdr answer[64];
	EQUAL(sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0), header.nlmsg_len);
	MUST(read(fd, answer, sizeof(answer)) > 0 && answer->nlmsg_type == header.nlmsg_type && answer->nlmsg_seq == 7);
	MUST(memmem(answer, answer->nlmsg_len, name, strlen(name) + 1));
	index.value ^= 1 << 30;
	EQUAL(writev(fd, parts, 2), header.nlmsg_len);
	MUST(recv(fd, answer, sizeof(answer), 0) > 0 && answer->nlmsg_type == NLMSG_ERROR);
	EQUAL(((struct nlmsgerr *)NLMSG_DATA(answer))->error, -EINVAL);
}

static const char *sought;
static int visits;

static int visit(const char *path, __attribute__((unused)) const struct stat *st, int kind, struct FTW *place)
{
	visits += kind == FTW_F && strcmp(path, sought) == 0 && strcmp(path + place->base, "state") == 0;
	return 0;
}

CASE(walks_give_the_programs_own_names)
{
	begin();
	char *root = strdup(text(CLASS "/%s/ports", name));
	sought = text("%s/1/state", root);
	EQUAL(nftw(root, visit, 8, FTW_PHYS), 0);
	EQUAL(visits, 1);
	FTS *walk = fts_open((char *[]){root, NULL}, FTS_PHYSICAL, NULL);
	MUST(walk);
	for (const FTSENT *entry; (entry = fts_read(walk));) {
		MUST(strlen(entry->fts_path) == entry->fts_pathlen && strncmp(entry->fts_path, root, strlen(root)) == 0);
		MUST(entry->fts_info != FTS_D || fts_children(walk, 0));
		visits += strcmp(entry->fts_path, sought) == 0 && access(entry->fts_accpath, R_OK) == 0;
	}
	EQUAL(fts_close(walk), 0);
	EQUAL(visits, 2);
}
