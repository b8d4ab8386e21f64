package tumamba.demo

import android.app.Application
import android.content.Intent
import android.os.Bundle
import android.widget.Button
import android.widget.TextView
import androidx.activity.ComponentActivity
import androidx.activity.viewModels
import androidx.core.content.FileProvider
import androidx.lifecycle.AndroidViewModel
import androidx.lifecycle.lifecycleScope
import androidx.lifecycle.viewModelScope
import java.io.File
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.Job
import kotlinx.coroutines.flow.MutableStateFlow
import kotlinx.coroutines.launch
import kotlinx.coroutines.runInterruptible
import tumamba.core.BenchmarkRow
import tumamba.core.TumambaException
import tumamba.segmenter.benchmarkModels

class BenchmarkState(val text: String, val isRunning: Boolean = false, val json: String? = null)

class BenchmarkViewModel(private val app: Application) : AndroidViewModel(app) {
    private val idleState = BenchmarkState(app.getString(R.string.benchmark_intro))
    val state = MutableStateFlow(idleState)
    private var job: Job? = null

    fun start() {
        state.value = BenchmarkState(app.getString(R.string.running), isRunning = true)
        job =
            viewModelScope.launch {
                var finalState = idleState
                try {
                    val results = runInterruptible(Dispatchers.Default) { benchmarkModels(app) }
                    val text = results.rows.joinToString("\n\n", transform = ::formatRow)
                    finalState = BenchmarkState(text, json = results.toJson())
                } catch (error: TumambaException) {
                    finalState = BenchmarkState(app.getString(R.string.error, error.message))
                } finally {
                    state.value = finalState
                }
            }
    }

    fun cancel() {
        job?.cancel()
    }

    private fun formatRow(row: BenchmarkRow): String {
        val (_, artifact, backend) = row.check.candidate
        val latency = row.latency ?: return row.failures
        val (p50, p90) = listOf(50, 90).map(latency::getPercentile)
        return app.getString(R.string.benchmark_row, artifact.file, backend.label, p50, p90)
    }
}

class BenchmarkActivity : ComponentActivity() {
    private val viewModel: BenchmarkViewModel by viewModels()

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        setContentView(R.layout.benchmark)
        val resultsView: TextView = findViewById(R.id.results)
        val runButton: Button = findViewById(R.id.run)
        val shareButton: Button = findViewById(R.id.share)
        runButton.setOnClickListener { viewModel.start() }
        shareButton.setOnClickListener { viewModel.state.value.json?.let(::shareResults) }
        lifecycleScope.launch {
            viewModel.state.collect { state ->
                resultsView.text = state.text
                runButton.isEnabled = !state.isRunning
                shareButton.isEnabled = state.json != null
            }
        }
    }

    /** Android moves a background app to the efficiency cores, which would distort the measurements. */
    override fun onStop() {
        super.onStop()
        if (!isChangingConfigurations) viewModel.cancel()
    }

    private fun shareResults(json: String) {
        val file = File(File(cacheDir, "results").apply { mkdirs() }, "phone.json").apply { writeText(json) }
        val intent =
            Intent(Intent.ACTION_SEND)
                .setType("application/json")
                .putExtra(Intent.EXTRA_STREAM, FileProvider.getUriForFile(this, "$packageName.files", file))
                .addFlags(Intent.FLAG_GRANT_READ_URI_PERMISSION)
        startActivity(Intent.createChooser(intent, null))
    }
}
