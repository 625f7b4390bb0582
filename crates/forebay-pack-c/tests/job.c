/* Uses every function as a job shell would: packs each node's table, merges them, and asks about the result. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "forebay_pack.h"

#define LIMIT (1 << 20)
#define ROW_2 "{\"mpi_rank\":2,\"pid\":90,\"hostname\":\"n8\",\"executable_name\":\"app\"}"

static forebay_buffer out;

/* Checks the status of a call and the text that it left in out. */
static void expect(forebay_status status, forebay_status expected, const char *text)
{
    if (status != expected || !strstr(out.data, text))
        fprintf(stderr, "got status %d and: %s\nwanted %d and: %s\n", status, out.data, expected, text);
    assert(status == expected && strstr(out.data, text) && strlen(out.data) == out.size);
    forebay_buffer_free(&out);
    assert(out.data == NULL);
}

static forebay_buffer pack(const char *text, unsigned flags)
{
    forebay_buffer packed;
    assert(forebay_pack(text, strlen(text), flags, &packed) == FOREBAY_OK);
    return packed;
}

static void tables(void)
{
    forebay_buffer job, parts[3];
    parts[0] = pack("{\"hosts\":[[\"n\",[[7,-1]]]],\"executables\":[[\"app\",[[-1,-1]]]],"
                    "\"ids\":[[0,1]],\"pids\":[[40,1]],\"ranks\":[[0,-1]]}",
                    FOREBAY_PACK_FROM_FLUX);
    parts[1] = parts[2] = pack("[" ROW_2 "]", 0);

    assert(forebay_merge(parts, 2, &job) == FOREBAY_OK);
    expect(forebay_merge(parts, 3, &out), FOREBAY_DUPLICATE_RANK, "rank 2");
    expect(forebay_unpack(job.data, job.size, LIMIT, &out), FOREBAY_OK, "\"app\"}," ROW_2 "]");
    expect(forebay_to_flux(job.data, job.size, LIMIT, &out), FOREBAY_OK, "\"pids\":[[40,1],49]");
    expect(forebay_query_rank(job.data, job.size, LIMIT, 2, &out), FOREBAY_OK, ROW_2);
    expect(forebay_query_host(job.data, job.size, LIMIT, "n8", &out), FOREBAY_OK, "[" ROW_2 "]");

    expect(forebay_query_rank(job.data, job.size, LIMIT, 3, &out), FOREBAY_NOT_FOUND, "rank 3");
    expect(forebay_query_host(job.data, job.size, LIMIT, NULL, &out), FOREBAY_INVALID, "NULL");
    expect(forebay_unpack(job.data, job.size, 10, &out), FOREBAY_TOO_LARGE, "10 bytes");
    expect(forebay_unpack(job.data, job.size - 1, LIMIT, &out), FOREBAY_DAMAGED, "truncated");

    forebay_buffer_free(&job);
    forebay_buffer_free(&parts[0]);
    forebay_buffer_free(&parts[1]);
}

static void graphs(void)
{
    forebay_buffer graph = pack("{\"nodes\":[{\"id\":\"2\"},{\"id\":\"1\"}]}", FOREBAY_PACK_SORT);
    expect(forebay_unpack(graph.data, graph.size, LIMIT, &out), FOREBAY_OK, "[{\"id\":\"1\"},{\"id\":\"2\"}]");
    expect(forebay_merge(&graph, 1, &out), FOREBAY_INVALID, "not a process table");
    forebay_buffer_free(&graph);
}

static void bad_arguments(void)
{
    expect(forebay_pack(NULL, 1, 0, &out), FOREBAY_INVALID, "NULL");
    expect(forebay_pack("", 0, 99, &out), FOREBAY_INVALID, "flags");
    expect(forebay_unpack(NULL, 0, LIMIT, &out), FOREBAY_DAMAGED, "not a packed file");
    assert(forebay_pack("", 0, 0, NULL) == FOREBAY_INVALID);
    forebay_buffer_free(NULL);
    forebay_buffer_free(&out);
}

int main(void)
{
    tables();
    graphs();
    bad_arguments();
    puts("ok");
    return 0;
}
