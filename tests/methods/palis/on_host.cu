// Runs the kernels' per-patch functions in a serial loop on the CPU, behind the kernels' signatures.

#include "kernel.cu"

extern "C" void host_accumulate_dice(const float* segments, const float* target, const unsigned char* active,
                                     float2* block_sums, float* moments, int patch_count, int column_count,
                                     int patch_px, float tau_inv, float projection_factor, int squared) {
    const Config config = {column_count, patch_px, tau_inv, projection_factor, squared};
    block_sums[0] = {};
    for (int patch = 0; patch < patch_count; ++patch) {
        float2 sums = {};
        if (active[patch]) accumulate_patch(patch, segments, target, config, sums, moments);
        block_sums[0] = {block_sums[0].x + sums.x, block_sums[0].y + sums.y};
    }
}

extern "C" void host_finalize_dice(const unsigned char* active, const float2* block_sums, const float* moments,
                                   float* loss, float* gradient, int patch_count) {
    *loss = 1.0f - compute_dice(block_sums[0]);
    for (int patch = 0; patch < patch_count; ++patch)
        write_patch_gradient(patch, active[patch], moments, block_sums[0], gradient);
}

template <class A, class B> constexpr bool is_same_type = false;
template <class A> constexpr bool is_same_type<A, A> = true;
static_assert(is_same_type<decltype(host_accumulate_dice), decltype(accumulate_dice)>);
static_assert(is_same_type<decltype(host_finalize_dice), decltype(finalize_dice)>);
