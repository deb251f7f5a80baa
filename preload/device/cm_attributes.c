// Saves a connection's set-up some round trips to the daemon.
//
// librdmacm asks for an ID's addresses, its path, and the attributes of each QP state, one at a time.
// So the first question takes the later ones along in a batch. The answers hold until the channel
// carries any other command, and for a moment at most: the program cannot tell that from a device
// on which a peer's message took that much longer to arrive.

#include "device/cm_attributes.h"

#include <infiniband/verbs.h>
#include <string.h>

#include "util/process.h"

enum { LIFETIME_NS = 5 * 1000 * 1000 };

// QUERY has the same layout, with its option in the place of the state.
struct question {
	struct rdma_ucm_cmd_hdr header;
	struct rdma_ucm_init_qp_attr request;
};

// The questions, in the order in which librdmacm asks them.
static const struct step {
	uint32_t command, subject;
} steps[LOOKAHEAD_STEPS] = {
	{RDMA_USER_CM_CMD_QUERY, RDMA_USER_CM_QUERY_ADDR},
	{RDMA_USER_CM_CMD_QUERY, RDMA_USER_CM_QUERY_GID},
	{RDMA_USER_CM_CMD_QUERY, RDMA_USER_CM_QUERY_PATH},
	{RDMA_USER_CM_CMD_INIT_QP_ATTR, IBV_QPS_INIT},
	{RDMA_USER_CM_CMD_INIT_QP_ATTR, IBV_QPS_RTR},
	{RDMA_USER_CM_CMD_INIT_QP_ATTR, IBV_QPS_RTS},
};

// Returns LOOKAHEAD_STEPS for any other command.
static unsigned step_of(const struct question *question)
{
	unsigned i = 0;
	while (i < LOOKAHEAD_STEPS && (steps[i].command != question->header.cmd || steps[i].subject != question->request.qp_state))
		i++;
	return i;
}

// Takes the next reply from a batch's, and returns the length of its data, or -1 for a refusal.
static ssize_t next_reply(const char **at, const char *end, const char **data)
{
	struct {
		uint32_t len; // of all that follows it
		struct reply_header header;
	} part;
	if ((size_t)(end - *at) < sizeof(part))
		return -1;
	memcpy(&part, *at, sizeof(part));
	if (part.len > end - *at - sizeof(part.len) || part.len < sizeof(part.header))
		return -1;
	*data = *at + sizeof(part);
	*at += sizeof(part.len) + part.len;
	return part.header.errno_ == 0 ? *at - *data : -1;
}

// Asks a question, and those of the steps from first on.
static int ask_ahead(struct lookahead *ahead, struct connection *c, struct exchange *x, const struct question *question, unsigned first)
{
	struct {
		uint32_t command;
		struct __attribute__((packed)) {
			uint32_t len;
			struct question question;
		} parts[LOOKAHEAD_STEPS];
	} batch = {CMD_BATCH, {{sizeof(*question), *question}}};
	unsigned count = 1;
	for (unsigned i = first; i < LOOKAHEAD_STEPS; i++, count++) {
		batch.parts[count].len = sizeof(*question);
		batch.parts[count].question = (struct question){
			{steps[i].command, sizeof(question->request), sizeof(ahead->answers[i].data)},
			{.id = question->request.id, .qp_state = steps[i].subject},
		};
	}
	*ahead = (struct lookahead){.id = question->request.id, .expiry_ns = now_ns() + LIFETIME_NS};
	struct exchange all = {.command = &batch, .command_len = sizeof(batch.command) + count * sizeof(batch.parts[0])};
	int result = connection_exchange_locked(c, &all);
	if (result < 0)
		return result;

	const char *at = all.data;
	const char *end = all.data + all.data_len;
	const char *data = NULL;
	ssize_t len = next_reply(&at, end, &data);
	if (len < 0)
		return connection_exchange_locked(c, x); // for the refusal and its cause
	x->data_len = len;
	memcpy(x->data, data, len);
	for (unsigned i = first; i < LOOKAHEAD_STEPS; i++) {
		struct answer *answer = &ahead->answers[i];
		len = next_reply(&at, end, &data);
		if (len > 0 && (size_t)len <= sizeof(answer->data)) {
			answer->len = len;
			memcpy(answer->data, data, len);
		}
	}
	return 0;
}

int lookahead_exchange(struct lookahead *ahead, struct connection *c, struct exchange *x)
{
	struct question question = {0};
	if (x->command_len == sizeof(question))
		memcpy(&question, x->command, sizeof(question));
	unsigned step = step_of(&question);
	if (step == LOOKAHEAD_STEPS) {
		ahead->expiry_ns = 0;
		return connection_exchange_locked(c, x);
	}
	const struct answer *answer = &ahead->answers[step];
	if (ahead->id != question.request.id || answer->len == 0 || answer->len > question.header.out || now_ns() >= ahead->expiry_ns)
		return ask_ahead(ahead, c, x, &question, step + 1);
	x->data_len = answer->len;
	memcpy(x->data, answer->data, answer->len);
	return 0;
}
