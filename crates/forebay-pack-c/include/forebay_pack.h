/* Packs, merges and queries Flux resource graphs and process tables in memory.
 *
 * Link with -lforebay_pack_c. The library starts no thread, and any
 * function may be called from any thread.
 *
 * Each function returns FOREBAY_OK and puts its result in *out, or returns
 * another status and puts a one-line message there. Either way, release *out
 * with forebay_buffer_free(). An input pointer may be NULL if its size is 0.
 */
#ifndef FOREBAY_PACK_H
#define FOREBAY_PACK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    FOREBAY_OK = 0,
    FOREBAY_INVALID = 1,        /* a bad argument, or content of the wrong kind */
    FOREBAY_DAMAGED = 2,        /* not packed, truncated, changed, or of a later version */
    FOREBAY_TOO_LARGE = 3,      /* unpacks to more than size_max */
    FOREBAY_DUPLICATE_RANK = 4,
    FOREBAY_NOT_FOUND = 5,
    FOREBAY_NO_MEMORY = 6,      /* no room for the result */
    FOREBAY_INTERNAL = 7        /* a fault in this library */
} forebay_status;

/* data[size] is 0, so text can be used as a string. data is NULL only if memory ran out. */
typedef struct {
    char *data;
    size_t size;
} forebay_buffer;

/* Frees the data and empties the buffer. An empty buffer, or NULL, is left alone. */
void forebay_buffer_free(forebay_buffer *buffer);

/* Gives back the same graph, with vertices by id and edges by source, not the same bytes. */
#define FOREBAY_PACK_SORT 1u
/* The input is a process table as Flux's job shell sends it. */
#define FOREBAY_PACK_FROM_FLUX 2u

/* Packs any bytes. flags is 0 or one of the above. */
forebay_status forebay_pack(const void *data, size_t size, unsigned flags, forebay_buffer *out);

/* Joins count packed process tables into one. */
forebay_status forebay_merge(const forebay_buffer *parts, size_t count, forebay_buffer *out);

/* The rest read packed bytes, and refuse them if they would unpack to more than size_max. */

forebay_status forebay_unpack(const void *packed, size_t size, uint64_t size_max, forebay_buffer *out);

/* A process table as Flux's job shell sends it. */
forebay_status forebay_to_flux(const void *packed, size_t size, uint64_t size_max, forebay_buffer *out);

/* The JSON that `forebay unpack --rank` and `--host` print. */
forebay_status forebay_query_rank(const void *packed, size_t size, uint64_t size_max, uint32_t rank,
                                  forebay_buffer *out);
forebay_status forebay_query_host(const void *packed, size_t size, uint64_t size_max, const char *host,
                                  forebay_buffer *out);

#ifdef __cplusplus
}
#endif

#endif
