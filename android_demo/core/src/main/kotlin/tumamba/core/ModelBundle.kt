package tumamba.core

import java.io.DataInputStream
import java.io.IOException
import java.io.InputStream
import java.nio.ByteBuffer
import java.nio.ByteOrder

/** The directory that `tumamba export` wrote. [openFile] opens one of its files by name. */
class ModelBundle(private val openFile: (String) -> InputStream) {
    val manifest = parseManifest(readFile("manifest.json") { it.readBytes() }.decodeToString())

    /** Reads the model file into one array of its exact size, since a large model can fill most of the heap. */
    fun readArtifact(artifact: Artifact): ByteArray =
        readFile(artifact.file) { ByteArray(artifact.sizeBytes.toInt()).also(DataInputStream(it)::readFully) }

    internal fun readSelfCheck(artifact: Artifact): SelfCheck {
        val scaleSpecs = manifest.outputs.map { TensorSpec(it.name, listOf(it.shape.sum())) }
        return SelfCheck(
            inputs = manifest.checkInputs.zip(manifest.inputs, ::readTensor),
            outputs = artifact.checkOutputs.zip(manifest.outputs, ::readTensor),
            shapes = manifest.outputs.map { it.shape },
            scales = manifest.checkScales.zip(scaleSpecs, ::readTensor),
        )
    }

    private fun <T> readFile(fileName: String, read: (InputStream) -> T): T =
        try {
            openFile(fileName).use(read)
        } catch (error: IOException) {
            throw TumambaException("The bundle's $fileName is missing or truncated. $ADD_MODEL_HINT", error)
        }

    private fun readTensor(fileName: String, spec: TensorSpec): FloatArray {
        val buffer = ByteBuffer.wrap(readFile(fileName) { it.readBytes() }).order(ByteOrder.LITTLE_ENDIAN)
        val expectedSize = spec.elementCount * if (spec.isInt64) Long.SIZE_BYTES else Float.SIZE_BYTES
        if (buffer.capacity() != expectedSize) {
            throw TumambaException("$fileName has ${buffer.capacity()} bytes, expected $expectedSize. $ADD_MODEL_HINT")
        }
        return FloatArray(spec.elementCount) { if (spec.isInt64) buffer.getLong().toFloat() else buffer.getFloat() }
    }
}
