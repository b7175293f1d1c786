/* Says when speech starts and stops, live, using Silero VAD. It needs no Python, and allocates nothing.
 *
 *     cellfuse export silero_vad.onnx -o c --name vad --stream --shape input=1,576 -i sr=16000
 *     gcc -O2 -Ic examples/speech_detector.c c/vad.o -lm -o speech_detector
 *     arecord -q -t raw -f S16_LE -r 16000 -c 1 | ./speech_detector
 *
 * It reads bare samples from its standard input: 16 kHz, one channel, 16 bits, little-endian.
 * The model is src/silero_vad/data/silero_vad.onnx in https://github.com/snakers4/silero-vad.
 */
#include <stdio.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "vad.h"

enum { RATE = 16000, FRAME = 512, CONTEXT = 64 }; /* the model sees each frame after the end of the last */
enum { PAUSE = 3 };                               /* so many silent frames do not yet end the speech */
static const float STARTS = 0.5f, GOES_ON = 0.35f; /* probabilities */

_Static_assert(vad_in_input_ELEMENTS == CONTEXT + FRAME, "export the model with --shape input=1,576");

static void say(const char *event, long long frame) {
    printf("%.2f\t%s\n", (double)frame * FRAME / RATE, event);
    fflush(stdout);
}

int main(void) {
    static char state[vad_STATE_BYTES], workspace[vad_WORKSPACE_BYTES];
    static float window[CONTEXT + FRAME];
    int16_t samples[FRAME];
    long long end = 0; /* the frame after the last one with speech */
    bool is_speaking = false;
    size_t count;

#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
#endif
    vad_reset(state);
    for (long long frame = 0; (count = fread(samples, sizeof *samples, FRAME, stdin)); frame++) {
        memcpy(window, window + FRAME, CONTEXT * sizeof *window);
        for (size_t n = 0; n < FRAME; n++) window[CONTEXT + n] = n < count ? samples[n] / 32768.0f : 0;

        float probability;
        int status = vad_step(state, workspace, window, &probability);
        if (status) {
            fprintf(stderr, "error: the model gave the result %d, which vad.h explains\n", status);
            return 1;
        }
        if (probability >= (is_speaking ? GOES_ON : STARTS)) {
            if (!is_speaking) say("speech", frame);
            is_speaking = true;
            end = frame + 1;
        } else if (is_speaking && frame + 1 - end > PAUSE) {
            say("silence", end);
            is_speaking = false;
        }
    }
    if (is_speaking) say("silence", end);
    if (ferror(stdin)) perror("error: cannot read the samples");
    return ferror(stdin) != 0;
}
