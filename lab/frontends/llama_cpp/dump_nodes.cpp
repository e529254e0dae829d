// Runs one prompt through a GGUF model on the CPU, and writes each float32 node of its graph.
// Usage: dump_nodes MODEL TOKENS FOLDER LIBRARIES. TOKENS holds int32 ids. FOLDER gets the nodes'
// values in `values`, and a line for each in `index`: its op, its sizes and its name.
#include <cstdio>
#include <fstream>
#include <string>
#include <vector>

#include "ggml-backend.h"
#include "llama.h"

struct Files {
    std::ofstream index, values;
};

static bool on_node(ggml_tensor *node, bool is_asking, void *data) {
    if (is_asking) {
        return node->type == GGML_TYPE_F32 && ggml_is_contiguous(node);
    }
    Files &files = *static_cast<Files *>(data);
    std::vector<char> bytes(ggml_nbytes(node));
    ggml_backend_tensor_get(node, bytes.data(), 0, bytes.size());
    files.values.write(bytes.data(), bytes.size());
    files.index << ggml_op_name(node->op);
    for (int axis = GGML_MAX_DIMS - 1; axis >= 0; axis--) {
        files.index << ' ' << node->ne[axis];
    }
    files.index << ' ' << node->name << '\n';
    return true;
}

static void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

int main(int count, char **arguments) {
    if (count != 5) {
        return 2;
    }
    std::vector<llama_token> tokens;
    std::ifstream prompt(arguments[2], std::ios::binary);
    for (llama_token id; prompt.read(reinterpret_cast<char *>(&id), sizeof id);) {
        tokens.push_back(id);
    }
    const std::string folder = arguments[3];
    Files files{std::ofstream(folder + "/index"), std::ofstream(folder + "/values", std::ios::binary)};

    llama_log_set(log_errors, nullptr);
    if (ggml_backend_reg_count() == 0) {  // a build whose backends are plug-ins
        ggml_backend_load_all_from_path(arguments[4]);
    }
    llama_backend_init();
    ggml_backend_dev_t no_devices[] = {nullptr};
    llama_model_params loading = llama_model_default_params();
    loading.devices = no_devices;
    loading.n_gpu_layers = 0;
    llama_model *model = llama_model_load_from_file(arguments[1], loading);
    if (!model) {
        return 1;
    }

    llama_context_params running = llama_context_default_params();
    running.n_ctx = running.n_batch = running.n_ubatch = tokens.size();
    running.n_threads = running.n_threads_batch = 1;  // they would wait for the callback at each node
    running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    running.type_k = running.type_v = GGML_TYPE_F32;
    running.cb_eval = on_node;
    running.cb_eval_user_data = &files;
    llama_context *context = llama_init_from_model(model, running);
    if (!context) {
        return 1;
    }

    llama_batch batch = llama_batch_init(tokens.size(), 0, 1);
    batch.n_tokens = tokens.size();
    for (int at = 0; at < batch.n_tokens; at++) {
        batch.token[at] = tokens[at];
        batch.pos[at] = at;
        batch.n_seq_id[at] = 1;
        batch.seq_id[at][0] = 0;
        batch.logits[at] = true;
    }
    const bool has_run = llama_decode(context, batch) == 0;
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return has_run && files.index.flush() && files.values.flush() ? 0 : 1;
}
